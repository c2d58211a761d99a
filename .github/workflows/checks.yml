name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04] # macos-15 is Apple Silicon.
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - uses: mamba-org/setup-micromamba@v2 # For llama.cpp.
      - run: .ci/run
      - run: .venv/bin/mlxtune doctor
        if: runner.os == 'macOS' && !cancelled()
