"""Strings, JSON in model replies, and JSON Schema."""
