"""What `lightning-kit check` runs: small jobs with every callback, against independent answers."""
