model_checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  dirpath: run
  filename: "{epoch}"
  save_top_k: -1
