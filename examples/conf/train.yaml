defaults:
  - lightning_kit/callbacks: all
  - trainer: default
  - logger: offline
  - optimizer: adamw
  - scheduler: constant
  - _self_
  - experiment: digits

seed: 0
ckpt_path: null  # a checkpoint to resume from
metric: val/loss  # what the script returns, for sweepers; never a test metric

callbacks:
  checkpoint:
    _target_: pytorch_lightning.callbacks.ModelCheckpoint
    dirpath: ${hydra:runtime.output_dir}/checkpoints
    save_last: true

hydra:
  searchpath: [pkg://lightning_kit.configs]
  # Not ${now:}, which would give each DDP rank of a multirun another folder. train.py sets the variable.
  run:
    dir: outputs/${oc.env:TRAIN_STARTED}
  sweep:
    dir: outputs/${oc.env:TRAIN_STARTED}
  job:
    env_set:
      WANDB_ERROR_REPORTING: "false"  # or an offline run could still reach for the network
