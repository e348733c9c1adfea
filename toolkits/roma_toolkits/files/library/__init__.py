"""The `documents` toolkit, and its full-text index."""
