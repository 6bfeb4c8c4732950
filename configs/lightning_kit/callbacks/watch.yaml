# @package callbacks
watch:
  _target_: lightning_kit.WatchCallback
  log: gradients  # or parameters, activations, a list of these, or all (the first two)
  log_freq: 100
  modules: null
  criterion: null
  log_graph: false
  histograms: true
  on_nonfinite: warn
