"""The frozen base: recording it, leaving it out of checkpoints, and putting it back."""
