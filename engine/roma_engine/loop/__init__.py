"""The ROMA loop. Start at `solve` in solve.py."""
