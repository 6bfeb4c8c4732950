"""Noticing a loss that has risen for good, and taking the run back to before."""
