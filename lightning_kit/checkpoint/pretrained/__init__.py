"""Folders for the `from_pretrained` of transformers and diffusers."""
