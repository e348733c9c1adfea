"""Finding better prompts with GEPA, from labelled examples. Every trial and reflection is an ordinary run."""
