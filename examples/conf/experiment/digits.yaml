# @package _global_
data:
  _target_: digits.Digits
  batch_size: 64
  corrupt: 0  # so many training images get a NaN, from the third epoch on

model:
  _target_: digits.Classifier
  features: 2048
  label_smoothing: 0.1

trainer:
  max_epochs: 20
  log_every_n_steps: 5

callbacks:
  ema:
    compare: true  # val/loss_training beside val/loss
  watch:
    log: all
    log_freq: 10
  executable:
    export_path: ${hydra:runtime.output_dir}/model.pt2
