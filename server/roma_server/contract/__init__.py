"""What the verbs take and return, on every face."""
