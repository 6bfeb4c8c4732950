# CSV, and W&B online.
csv:
  _target_: pytorch_lightning.loggers.CSVLogger
  save_dir: ${hydra:runtime.output_dir}
  name: csv
  version: null
wandb:
  _target_: pytorch_lightning.loggers.WandbLogger
  save_dir: ${hydra:runtime.output_dir}
  project: null
  entity: null
  name: null
  id: null
