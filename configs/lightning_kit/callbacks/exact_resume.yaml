# @package callbacks
exact_resume:
  _target_: lightning_kit.ExactResume
  seed: null
