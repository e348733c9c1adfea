"""Telling apart what a reply's text holds: reasoning, tool calls and the answer."""
