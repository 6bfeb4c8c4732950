# @package callbacks
trainable_only:
  _target_: lightning_kit.TrainableOnlyCheckpoint
  keep: null
  save_base: true
  on_base_mismatch: error
  pickle_hyperparameters: false
