# Complete in itself: an app's own trainer/default.yaml would stand in for ours in a defaults list.
_target_: pytorch_lightning.Trainer
default_root_dir: ${hydra:runtime.output_dir}
accelerator: auto
strategy:
  _target_: pytorch_lightning.strategies.FSDPStrategy
  sharding_strategy: FULL_SHARD
  state_dict_type: full  # TrainableOnlyCheckpoint cannot leave the base out of a sharded one
devices: 2
num_nodes: 1
precision: 32-true
max_epochs: 10
max_steps: -1
accumulate_grad_batches: 1
gradient_clip_val: null
log_every_n_steps: 50
