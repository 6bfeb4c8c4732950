"""Bytes: atomic writes, archives and safetensors. Nothing here imports Lightning."""
