"""Which outside agents a caller's run may use."""

from collections.abc import Sequence

from roma_engine import RomaError, Subtask
from roma_server.config.settings import Settings
from roma_server.contract.caller import Caller


def allowed(settings: Settings, caller: Caller, subtasks: Sequence[Subtask] | None = None) -> list[str]:
    """Their names. The caller's own `subtasks` are refused if they name another."""
    names = [name for name, options in settings.agents.items() if options.shared or not caller.on_shared_server]
    for subtask in subtasks or ():
        for executor in subtask.executors:
            if executor in settings.agents and executor not in names:
                raise RomaError(
                    f"This server is shared, and the agent {executor} would read files and run commands on it. "
                    f"To allow that, the operator sets shared = true under [agents.{executor}] in roma.toml."
                )
    return names
