# @package callbacks
# The five main callbacks. posthoc_ema, exact_resume and guard are added by name.
defaults:
  - ema
  - trainable_only
  - watch
  - hparams
  - executable
