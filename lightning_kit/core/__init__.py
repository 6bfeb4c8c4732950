"""Pure helpers on tensors and plain data. Nothing here imports Lightning."""
