"""Registering this server in the settings of MCP hosts."""
