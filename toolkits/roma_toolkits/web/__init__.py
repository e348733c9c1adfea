"""The `web` toolkit."""
