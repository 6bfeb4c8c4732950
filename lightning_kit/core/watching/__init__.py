"""Statistics of gradients and parameters, and the graph of what ran."""
