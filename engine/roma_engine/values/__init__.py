"""The data that flows through a tree."""
