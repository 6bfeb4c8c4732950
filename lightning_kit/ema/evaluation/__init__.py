"""Evaluating on an average, and telling whose each write to the module is meanwhile."""
