"""Executables and the record of a run: tracing a copy of a module, checking the result, and loading it."""
