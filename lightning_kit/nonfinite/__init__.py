"""Weights that went to NaN or inf: the check, the mark, and the last good file."""
