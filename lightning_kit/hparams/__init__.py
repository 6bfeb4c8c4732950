"""A run's settings: masked, compared, and written to loggers."""
