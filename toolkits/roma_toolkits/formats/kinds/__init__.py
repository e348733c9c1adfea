"""A reader for each kind of file that is neither plain text, a PDF nor a table. Everything here blocks."""
