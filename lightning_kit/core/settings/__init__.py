"""A run's settings as plain data: converted, masked, counted and compared."""
