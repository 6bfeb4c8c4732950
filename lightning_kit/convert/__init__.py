"""A checkpoint's weights in formats that need no kit."""
