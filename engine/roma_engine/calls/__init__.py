"""A model call or a tool call, as steps of the journal."""
