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

  # Publishes what a user would paste into a report, with the race against mlx-lm.
  doctor:
    runs-on: macos-15
    timeout-minutes: 30
    defaults:
      run:
        shell: bash # With pipefail, so that tee does not hide a failed check.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: scripts/setup
      - run: .venv/bin/mlxtune doctor --json doctor.json | tee doctor.txt
      - name: Write the job's summary
        if: ${{ !cancelled() }}
        run: sed -n '/^```text$/,$p' doctor.txt >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: doctor
          path: |
            doctor.txt
            doctor.json
