"""Running averages of weights: accumulating them, swapping them into a module, and post-hoc snapshots."""
