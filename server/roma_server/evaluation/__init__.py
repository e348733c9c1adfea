"""Measuring the engine on a file of questions. Every question and judgement is an ordinary run."""
