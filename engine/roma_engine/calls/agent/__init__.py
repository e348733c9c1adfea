"""An outside agent's work on one task, as steps of the journal."""
