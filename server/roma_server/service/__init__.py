"""The verbs that every face offers."""
