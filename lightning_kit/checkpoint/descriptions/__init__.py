"""What a save notes of the module and the run, for the tools that have neither."""
