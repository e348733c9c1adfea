"""The host as the model: how its requests, and what to do with them, are worded."""
