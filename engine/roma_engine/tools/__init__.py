"""What a tool is, and which tools a run offers."""
