defaults:
  - lightning_kit/callbacks: all
  - trainer: default
  - logger: offline
  - optimizer: adamw
  - scheduler: constant
  - lightning_kit/run: resumable
  - _self_
  - experiment: digits

seed: 0
ckpt_path: null  # another run's checkpoint, from which this run begins
evaluate: null  # a checkpoint to score, with no training
metric: val/loss  # what the script returns, for sweepers; never a test metric
report: null  # a function that an experiment calls after training

callbacks:
  best:
    monitor: val/loss

hydra:
  searchpath: [pkg://lightning_kit.configs]
  sweep:  # as in 0-optimizer.lr_0.0003-5d1f07c2; the digest tells apart what the short name does not
    subdir: ${hydra.job.num}-${lightning_kit.job_name:${hydra.overrides.task}}-${lightning_kit.digest:${hydra_override_dirname:}}
  callbacks:
    table:
      _target_: console.SweepTable
  job:
    env_set:
      WANDB_ERROR_REPORTING: "false"  # or an offline run could still reach for the network
