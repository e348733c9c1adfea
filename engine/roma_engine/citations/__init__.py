"""Citation marks, and the checks that code makes of them."""
