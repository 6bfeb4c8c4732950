"""Whatever imports Lightning, wandb or Hydra to serve the callbacks."""
