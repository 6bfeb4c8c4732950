"""Formats on disk. Nothing here imports Lightning."""
