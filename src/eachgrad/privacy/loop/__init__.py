"""A run inside a loop that the user drives: their code takes a batch, calls backward and steps."""
