"""Settings, wiring and the faces of roma-mcp. Nothing here is a public Python interface."""
