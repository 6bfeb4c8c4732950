_target_: module.Regressor
net:
  _target_: module.Net
  width: 512
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
  betas: [0.9, 0.99]
scheduler:
  _target_: torch.optim.lr_scheduler.MultiStepLR
  _partial_: true
  milestones: [1]
