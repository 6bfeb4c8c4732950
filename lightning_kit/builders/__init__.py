"""Optimizers, schedulers and Trainers from configs."""
