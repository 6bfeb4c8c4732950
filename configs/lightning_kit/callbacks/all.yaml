# @package callbacks
# The five main callbacks. posthoc_ema and exact_resume are added by name.
defaults:
  - ema
  - trainable_only
  - watch
  - hparams
  - executable
