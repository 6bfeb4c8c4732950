# @package callbacks
guard:
  _target_: lightning_kit.DivergenceGuard
  on_nonfinite: skip
  spike_sigmas: null
  window: 128
  max_skips: 10
  diagnose: true
  on_divergence: warn
  max_rollbacks: 3
