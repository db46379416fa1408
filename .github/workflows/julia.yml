# The real install from the General registry, on each Julia that has pins, and the tests that need it.
name: Julia

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    # The registry changes even when this project does not.
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  julia:
    runs-on: ubuntu-latest
    timeout-minutes: 150
    strategy:
      fail-fast: false
      matrix:
        julia: ["1.10", "1.12"]
    defaults:
      run:
        shell: bash -el {0}
    steps:
      - uses: actions/checkout@v4
      - uses: julia-actions/setup-julia@v2
        with:
          version: ${{ matrix.julia }}
      # conda-forge's Python has the OpenSSL that Julia 1.12 needs.
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: bridge
          create-args: python=3.12 pip
      - run: pip install -e ".[test]"
      - run: python -m bridge install --julia "$(command -v julia)"
      - run: python -m bridge install --cuda --add JLArrays Catalyst Sundials JumpProcesses
      # The tests skip where the environment is missing, so make sure that it is not.
      - run: python -m bridge check julia cpu
      - run: pytest -m julia
