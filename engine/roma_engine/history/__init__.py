"""Reading a stored run: its tree, and the steps that a rerun keeps."""
