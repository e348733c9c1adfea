"""The `code` toolkit and its sandboxes."""
