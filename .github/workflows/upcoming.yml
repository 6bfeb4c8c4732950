# What others release can break us without a commit of ours.
name: Upcoming releases

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { session: newest, python: "3.14" }
          - { session: prerelease, python: "3.11" }
    env:
      # Without it, torch is its newest release.
      PIP_EXTRA_INDEX_URL: ${{ matrix.session == 'prerelease' && vars.TORCH_PRERELEASE_INDEX || '' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install nox
      - run: nox -s ${{ matrix.session }}
