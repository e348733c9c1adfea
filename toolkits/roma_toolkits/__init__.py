"""Built-in toolkits and the MCP client. Nothing here is a public Python interface."""
