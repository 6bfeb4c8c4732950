# @package _global_
defaults:
  - override /lightning_kit/callbacks: [all, posthoc_ema]

data:
  _target_: digits.Digits
  batch_size: 128

model:
  _target_: diffusion.Diffusion
  width: 256
  depth: 3
  dropout: 0.2

report:
  _target_: diffusion.report

trainer:
  max_epochs: 600  # of 9 steps
  check_val_every_n_epoch: 20
  log_every_n_steps: 9

callbacks:
  ema:
    decay: 0.998  # a horizon of 500 steps
    compare: true  # val/loss_training beside val/loss
  posthoc_ema:
    snapshot_every_n_steps: 270
    dirpath: ${hydra:runtime.output_dir}/posthoc
  last:
    every_n_train_steps: 180  # Before the first snapshot, so that a rerun knows the snapshots as its own.
