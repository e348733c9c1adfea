"""The ROMA loop as a library. Only the names listed here are public."""

from roma_engine.api import solve
from roma_engine.errors import Failure, Interruption, OutcomeUnknown, RomaError, ToolError
from roma_engine.models.protocol import Call, FunctionModel, Message, Model, Reply, Request, ToolSpec, Traits
from roma_engine.roles.model_roles import ModelRoles
from roma_engine.runtime.run import Place
from roma_engine.tools.protocol import Tool, ToolContext, Toolkit, ToolkitConfig, ToolResult
from roma_engine.values.spec import Limits
from roma_engine.values.tasks import (
    Approval,
    Brief,
    Decision,
    Gap,
    Item,
    Plan,
    Result,
    Source,
    Strict,
    Subtask,
    Usage,
    Verdict,
)

__all__ = [
    "Approval",
    "Brief",
    "Call",
    "Decision",
    "Failure",
    "FunctionModel",
    "Gap",
    "Interruption",
    "Item",
    "Limits",
    "Message",
    "Model",
    "ModelRoles",
    "OutcomeUnknown",
    "Place",
    "Plan",
    "Reply",
    "Request",
    "Result",
    "RomaError",
    "Source",
    "Strict",
    "Subtask",
    "Tool",
    "ToolContext",
    "ToolError",
    "ToolResult",
    "ToolSpec",
    "Toolkit",
    "ToolkitConfig",
    "Traits",
    "Usage",
    "Verdict",
    "solve",
]
