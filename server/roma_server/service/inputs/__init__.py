"""What a caller gives a run to work on: files, uploads, the open project, a repository, and agents."""
