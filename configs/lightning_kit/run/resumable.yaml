# @package _global_
# The same command with the same run_name= continues its run.
run_name: null  # null starts a new run, named after the time
ckpt_path: last  # for the app to pass to `fit`
wandb_name: ${lightning_kit.run_name:${run_name}}
wandb_id: ${lightning_kit.run_id:${hydra:runtime.output_dir}}
wandb_resume: ${lightning_kit.run_resume:${run_name}}

callbacks:
  exact_resume:
    _target_: lightning_kit.ExactResume
  trainable_only:  # Its atomic writes survive kill -9.
    _target_: lightning_kit.TrainableOnlyCheckpoint
  best:
    _target_: ${lightning_kit.package:${oc.select:trainer._target_,null}}.callbacks.ModelCheckpoint
    dirpath: ${hydra:runtime.output_dir}/checkpoints
    filename: best
    monitor: ???
    mode: min
    enable_version_counter: false
  last:  # Unmonitored, or it would be rewritten only when the score improves.
    _target_: ${lightning_kit.package:${oc.select:trainer._target_,null}}.callbacks.ModelCheckpoint
    dirpath: ${hydra:runtime.output_dir}/checkpoints
    save_last: true
    save_top_k: 0
    every_n_train_steps: 500
    enable_version_counter: false

trainer:
  default_root_dir: ${hydra:runtime.output_dir}

hydra:
  run:
    # With microseconds, so that two unnamed runs never take each other for their own past.
    dir: outputs/${lightning_kit.run_folder:${run_name},${now:%Y-%m-%d/%H-%M-%S-%f}}
  sweep:
    dir: outputs/${lightning_kit.run_folder:${run_name},${now:%Y-%m-%d/%H-%M-%S-%f}}
    # The number alone would let a job continue one that had other settings.
    subdir: ${hydra.job.num}-${lightning_kit.digest:${hydra_override_dirname:}}
