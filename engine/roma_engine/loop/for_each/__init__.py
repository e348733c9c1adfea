"""A subtask that is done once for each item of a list. Code makes its plan, and accounts for every item."""
