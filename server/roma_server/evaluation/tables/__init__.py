"""Scoring a table against labelled rows: one that a recipe makes for the purpose, or a finished run's."""
