"""The table `[tools.repo]` of roma.toml."""

from pydantic import Field

from roma_engine import Strict


class Options(Strict):
    check_seconds: float = Field(600, gt=0, le=86_400)
    check_variables: list[str] = Field(default_factory=list)
    """The names of further environment variables that the check needs."""
