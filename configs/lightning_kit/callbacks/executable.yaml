# @package callbacks
executable:
  _target_: lightning_kit.ExecutableMetadataCallback
  export_path: null  # such as ${hydra:runtime.output_dir}/model.pt2
  export_module: null
  export_best: false
  dynamic_shapes: null
  on_mismatch: warn
  restore_rng: true
