repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and import-linter
        entry: nox -R -s lint
        language: system
        types: [python]
        pass_filenames: false
