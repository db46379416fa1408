# The built-in engine on each operating system, with the newest and the oldest llvmlite.
name: Systems

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, windows-latest, macos-latest]
        llvmlite: [llvmlite, llvmlite==0.45.0]
    env:
      PYTHONUTF8: "1"  # for the tests that read the docs
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -e ".[test]" "${{ matrix.llvmlite }}"
      - run: python -m bridge check builtin cpu
      - run: pytest -n auto
