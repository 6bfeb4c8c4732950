"""Hyperparameters and other objects in a checkpoint: reading around them, and stand-ins."""
