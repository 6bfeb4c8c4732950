"""What ExactResume does to Lightning's loops and to data loaders. No other callback may rest on it."""
