"""A run while a process works on it: its journal, budget, clock and concurrency."""
