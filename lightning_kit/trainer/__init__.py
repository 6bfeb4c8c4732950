"""What the features need of Lightning and of the process. Only `callback.py` imports Lightning."""
