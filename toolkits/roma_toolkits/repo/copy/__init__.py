"""A view as real files, in which commands can run."""
