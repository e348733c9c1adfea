"""Reading file formats as text and tables. Everything here blocks."""
