_target_: torch.optim.lr_scheduler.StepLR
step_size: 10
gamma: 0.1
