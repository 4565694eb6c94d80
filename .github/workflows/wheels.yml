name: Wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths:
      - .github/cibuildwheel.toml
      - .github/workflows/wheels.yml
      - setup.py
      - opdeck/op_builder/build/**
      - opdeck/op_builder/prebuild.py
      - "**.cpp"
      - "**.h"
  schedule:
    - cron: "43 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # Set this repository variable to an index of torch's CPU builds, to skip gigabytes of CUDA.
  PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}

jobs:
  # Each wheel is then installed and tested on its own system, with no compiler.
  wheel:
    name: Wheel on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install --constraint constraints.txt cibuildwheel
      - run: python -m cibuildwheel --config-file .github/cibuildwheel.toml --output-dir wheelhouse
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: wheelhouse/*.whl
          if-no-files-found: error

  extra:
    name: The compiler from pip on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    env:
      CXX: python -m ziglang c++  # the runners have compilers of their own
      DS_ACCELERATOR: cpu  # a Mac would choose MPS, which runs none of the C++ kernels
      OPDECK_KERNELS: native
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install --constraint constraints.txt ".[compiler,testing]" numpy
      - run: opdeck report --verify
      - run: python -m pytest --pyargs opdeck.testing.conformance
        working-directory: ${{ runner.temp }}
