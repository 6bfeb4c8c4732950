"""Statistics of gradients and parameters, the graph of what ran, and the plot."""
