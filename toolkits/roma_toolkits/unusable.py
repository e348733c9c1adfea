"""A stand-in for a toolkit that could not be set up."""

from collections.abc import Iterable, Sequence

from roma_engine import Tool, ToolError, Toolkit


class Unusable(Toolkit):
    """Reports its fault where its tools would be listed, so that the other toolkits still work."""

    def __init__(self, name: str, description: str, reason: str, *, secrets: Iterable[str] = ()) -> None:
        super().__init__(name, description, secrets=secrets)
        self._reason = reason

    async def tools(self) -> Sequence[Tool]:
        raise ToolError(self._reason)
