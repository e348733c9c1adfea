"""The `files` and `documents` toolkits."""
