"""Where a bad step's first NaN or inf arose."""
