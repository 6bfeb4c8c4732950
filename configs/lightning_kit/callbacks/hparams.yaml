# @package callbacks
hparams:
  _target_: lightning_kit.HparamLogger  # finds the job's config by itself
  key_prefix: _
  extras: null
  extra_secret_keys: []
