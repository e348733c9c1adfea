"""The tables beside the journal, each with its queries."""
