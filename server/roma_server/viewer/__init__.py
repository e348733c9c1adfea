"""The viewer: one page, for a browser and for hosts that show MCP Apps."""
