name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is the default. `make test-newest` finds the newer one by itself.
          python-version: |
            3.x
            3.11
      - run: .ci/run

  # What a student does, and then the tests of all that differs between systems.
  systems:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest, ubuntu-24.04-arm]
        # The runner's own compiler, or the one that pip brings.
        cc: ["", python -m ziglang cc]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    env:
      CC: ${{ matrix.cc }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.x"
      - run: python -m pip install ".[compiler]" pytest
      - run: python -m minigrad
      - run: python -W error examples/digits.py
      - run: python -m pytest -q tests/compiler/test_platforms.py tests/compiler/test_toolchain.py
      - run: make demo test
        if: runner.os != 'Windows' && matrix.cc == ''
