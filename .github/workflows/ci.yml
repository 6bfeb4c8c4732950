name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest]
        session: [lint, tests, strategies, libraries, serving, deepspeed, downstream, docs, installed, lowest, newest]
        include:
          - { os: windows-latest, session: tests }
          - { os: macos-latest, session: tests }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.session == 'newest' && '3.14' || '3.11' }}
      - run: pip install nox
      - run: nox -s ${{ matrix.session }}
