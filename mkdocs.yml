site_name: lightning_kit
theme: readthedocs
validation:
  anchors: warn
nav:
  - Guide:
      - index.md
      - tutorial.md
      - ema.md
      - checkpoints.md
      - watch.md
      - hparams.md
      - executable.md
      - resume.md
      - guard.md
  - How-to:
      - how-to/projects.md
      - how-to/training.md
      - how-to/runs.md
      - how-to/lora.md
      - how-to/serving.md
      - how-to/libraries.md
      - how-to/examples.md
  - Reference:
      - api.md
      - cli.md
      - distributed.md
      - versions.md
      - errors.md
      - formats.md
      - benchmarks.md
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
            separate_signature: true
            docstring_section_style: list
            members: false  # api.md names those that are public.
