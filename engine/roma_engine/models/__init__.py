"""Models: the protocol, and adapters for LiteLLM and for commands."""
