# @package callbacks
watch:
  _target_: lightning_kit.WatchCallback
  log: gradients
  log_freq: 100
  modules: null
  criterion: null
  log_graph: false
  histograms: true
  on_nonfinite: warn
