"""What the verbs give back: a run's state, its trace, and both cut to fit their reader."""
