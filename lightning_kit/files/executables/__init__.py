"""Executables: tracing a copy of a module, checking the result, and loading it."""
