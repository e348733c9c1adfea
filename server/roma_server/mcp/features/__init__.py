"""What MCP offers beside tools: prompts, resources, subscriptions, tasks and an app."""
