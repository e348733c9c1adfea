"""Git as a store of contents and a merge tool. Everything here blocks."""
