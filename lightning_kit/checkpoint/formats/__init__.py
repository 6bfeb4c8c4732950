"""The containers that a checkpoint comes in, read in one process."""
