"""Rewriting a checkpoint with another library's average as one of ours."""
