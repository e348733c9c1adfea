"""Recipes: saved arguments of `solve`, with parameters."""
