"""Talking to one server: its shared connection, transports, login and questions."""
