"""Handing the requests of a run out to the subagents of its host, which are its workers."""
