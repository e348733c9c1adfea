"""The `data` toolkit: SQL over tables."""
