"""The ROMA loop as a library. Only the names listed here are public."""

from roma_engine.errors import OutcomeUnknown, RomaError, ToolError
from roma_engine.tasks import Approval, Decision, Gap, Source, Strict, Usage
from roma_engine.tools import Tool, ToolContext, Toolkit, ToolkitConfig, ToolResult

__all__ = [
    "Approval",
    "Decision",
    "Gap",
    "OutcomeUnknown",
    "RomaError",
    "Source",
    "Strict",
    "Tool",
    "ToolContext",
    "ToolError",
    "ToolResult",
    "Toolkit",
    "ToolkitConfig",
    "Usage",
]
