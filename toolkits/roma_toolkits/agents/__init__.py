"""Outside coding agents as leaves, over the Agent Client Protocol (ACP)."""
