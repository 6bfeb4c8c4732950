# @package callbacks
posthoc_ema:
  _target_: lightning_kit.PostHocEMACallback
  sigma_rels: [0.05, 0.1]
  snapshot_every_n_steps: 1000
  dirpath: null
