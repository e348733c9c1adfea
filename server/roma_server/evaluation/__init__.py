"""Measuring the engine on questions, or on labelled rows. Every piece of work is an ordinary run."""
