"""Where runs are kept: the journal in a database, and files in a workspace."""
