"""Running averages of weights, and swapping them into a module."""
