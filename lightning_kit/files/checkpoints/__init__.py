"""Checkpoints and their base files: what is left out and put back, and getting the weights out."""
