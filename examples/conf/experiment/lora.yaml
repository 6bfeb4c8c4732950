# @package _global_
data:
  _target_: lora.Text
  name: ${model.name}
  path: null  # a text file; by default, Python's help topics
  encoding: utf-8-sig  # UTF-8, with or without a byte-order mark
  length: 64
  batch_size: 4
  held_out: 24

model:
  _target_: lora.LanguageModel
  name: distilbert/distilgpt2  # on the Hugging Face Hub, or a folder
  lora:  # the arguments of PEFT's LoraConfig
    r: 8
    lora_alpha: 16
    target_modules: [c_attn]
    fan_in_fan_out: true

report:
  _target_: lora.report
  prompt: The "with" statement

optimizer:
  lr: 2.0e-3

trainer:
  max_epochs: 100  # max_steps ends the run sooner
  max_steps: 70
  val_check_interval: 35
  check_val_every_n_epoch: null  # Count steps across epochs, which a short file makes short.
  log_every_n_steps: 5

callbacks:
  trainable_only:
    save_base: false  # The base can be downloaded again.
  watch:
    log_freq: 10
  last:
    every_n_train_steps: 35
