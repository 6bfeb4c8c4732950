site_name: lightning_kit
theme: readthedocs
validation:
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - recipes.md
  - libraries.md
  - ema.md
  - importing.md
  - checkpoints.md
  - watch.md
  - guard.md
  - hparams.md
  - executable.md
  - serving.md
  - resume.md
  - hydra.md
  - examples.md
  - cli.md
  - comparing.md
  - distributed.md
  - versions.md
  - systems.md
  - errors.md
  - benchmarks.md
  - api.md
  - formats.md
  - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
