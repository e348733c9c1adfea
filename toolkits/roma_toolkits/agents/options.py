"""A table `[agents.NAME]` of roma.toml."""

from typing import Literal, Self

from pydantic import Field, model_validator

from roma_engine import Strict


class AgentOptions(Strict):
    preset: Literal["claude", "codex", "gemini", "opencode"] | None = None
    command: list[str] | None = Field(default=None, min_length=1)
    """Any agent that speaks ACP. With a preset, it takes the place of the program's name."""
    mode: str | None = None
    env: dict[str, str] = Field(default_factory=dict)
    description: str = ""
    shared: bool = False
    """Whether the callers of a shared server may use it."""
    max_concurrency: int = Field(default=8, ge=1)  # Each session is a process of a few hundred megabytes.
    timeout_seconds: float = Field(default=1800, gt=0, le=86_400)
    input_usd_per_million: float | None = Field(default=None, ge=0)
    output_usd_per_million: float | None = Field(default=None, ge=0)

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if not self.preset and not self.command:
            raise ValueError(
                "give preset (claude, codex, gemini or opencode), or command for any agent that speaks ACP"
            )
        if self.preset and self.mode:
            raise ValueError("a preset has the mode in which its agent asks first, so leave out mode")
        if (self.input_usd_per_million is None) != (self.output_usd_per_million is None):
            raise ValueError("give both input_usd_per_million and output_usd_per_million, or neither")
        return self
