"""A program as a model: an agent's command line with all that makes it an agent turned off, or any command."""

from roma_engine.models.command.model import CommandModel
from roma_engine.models.command.nesting import NESTING_VARIABLE, refuse_nesting

__all__ = ["NESTING_VARIABLE", "CommandModel", "refuse_nesting"]
