"""SQLite and PostgreSQL, their formats, and copying from one to the other."""
