# @package callbacks
ema:
  _target_: lightning_kit.EMACallback
  decay: null  # 0.999, and no cap on a function given as warmup
  warmup: ratio
  inv_gamma: 1.0
  power: 0.6666666666666666
  start_step: 0
  every_n_steps: 1
  include: null
  exclude: null
  buffers: null
  device: null
  evaluate: true
  apply_on_fit_end: true
  compare: false
  name: ema
