# CSV, and W&B without a network or an account. `wandb sync` uploads the run later.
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
  name: ${oc.select:wandb_name,null}  # lightning_kit/run sets these three
  id: ${oc.select:wandb_id,null}
  resume: ${oc.select:wandb_resume,null}
  mode: offline  # `offline: true` would switch the whole process, later jobs included
  settings:
    quiet: true
