"""Listing, comparing and averaging the files that runs left."""
