"""Verifying a result: what code can check, what the verifier is shown, and what follows from its verdict."""
