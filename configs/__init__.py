"""Hydra config groups, found through `pkg://lightning_kit.configs`."""
