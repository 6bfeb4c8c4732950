# For a scheduler that steps once an epoch, as Lightning does by default.
_target_: torch.optim.lr_scheduler.CosineAnnealingLR
T_max: ${trainer.max_epochs}
eta_min: 0.0
