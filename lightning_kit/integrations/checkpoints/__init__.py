"""The pipeline through which a Trainer saves and loads."""
