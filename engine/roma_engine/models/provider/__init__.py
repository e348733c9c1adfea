"""Any provider, through LiteLLM."""

from roma_engine.models.provider.adapter import close_connections
from roma_engine.models.provider.model import ProviderModel

__all__ = ["ProviderModel", "close_connections"]
