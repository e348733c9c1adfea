"""Toolkits for crypto markets."""
