"""The loaders of a resumable fit: seeded, saved, and opened at any batch."""
