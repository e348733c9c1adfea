"""The loop on a repository: a leaf's result is a patch, aggregation merges, and the check verifies."""
