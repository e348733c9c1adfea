"""Listening on stdio and HTTP."""
