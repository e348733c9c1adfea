"""The operator's settings and profiles."""
