"""Runs spread over machines. Servers enqueue; a worker owns each run, and hands its leaves to all the workers."""
