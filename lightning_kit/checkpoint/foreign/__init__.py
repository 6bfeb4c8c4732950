"""Taking over the averages that other libraries wrote."""
