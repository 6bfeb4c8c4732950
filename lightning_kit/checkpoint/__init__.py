"""What a checkpoint is: its sections, its reader, and the loaders."""
