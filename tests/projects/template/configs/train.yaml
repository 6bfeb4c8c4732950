defaults:
  - model: mlp
  - callbacks: default
  - lightning_kit/callbacks: all
  - _self_

hydra:
  searchpath: [pkg://lightning_kit.configs]
  run:
    dir: run

ckpt_path: null

trainer:
  _target_: lightning.pytorch.Trainer
  accelerator: cpu
  max_epochs: 1
  default_root_dir: run
