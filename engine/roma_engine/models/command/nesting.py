"""The guard against recursion.

An agent program starts its user's MCP servers, and roma-mcp may be one. If that server began runs, each of their model
calls would start the program again, with no limit and outside the first run's budget.
"""

import os
from pathlib import Path

from roma_engine.errors import RomaError

NESTING_VARIABLE = "ROMA_BENEATH_MODEL"
SCRATCH_PREFIX = "roma-mcp-model-"
AGENT_MARK = ".roma-mcp-agent"


def mark_agents_folder(folder: Path) -> dict[str, str]:
    """For a copy in which an agent is to work. The mark lies beside it. Returns the variables to add."""
    (folder.parent / AGENT_MARK).touch()
    return {NESTING_VARIABLE: "1"}


def refuse_nesting() -> None:
    """Raise if this process descends from a program that is answering a run's model call, or doing its task."""
    if os.environ.get(NESTING_VARIABLE) or _started_in_scratch():
        raise RomaError(
            "This roma-mcp was started by a program that is serving as the model or agent of another run, so it does "
            "no work: each level would start the next. Answer the request yourself, without this server."
        )


def _started_in_scratch() -> bool:
    """Some programs pass few variables on to their servers, but all start them in their own working folder."""
    try:
        parent = Path.cwd().parent
        return parent.name.startswith(SCRATCH_PREFIX) or (parent / AGENT_MARK).exists()
    except OSError:  # The working folder has been deleted.
        return False
