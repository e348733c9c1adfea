"""What the page reads of a job: its inputs, its rows, its changes to a repository, and its files."""
