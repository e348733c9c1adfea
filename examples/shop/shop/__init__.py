"""A tiny shop, for the guides to audit and change."""
