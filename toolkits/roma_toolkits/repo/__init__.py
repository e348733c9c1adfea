"""Changing a git repository: a snapshot of it, views of that, the check, and the `repo` toolkit."""
