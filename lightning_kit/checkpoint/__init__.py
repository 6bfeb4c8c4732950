"""Checkpoints: the pipeline through which a Trainer saves and loads, and loaders that need no Trainer."""
