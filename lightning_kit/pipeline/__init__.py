"""A Trainer's save and load. Nothing else wraps its methods for them."""
