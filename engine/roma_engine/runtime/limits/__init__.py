"""What binds a run: its budget, the shares of chained runs, and the slots for calls in flight."""
