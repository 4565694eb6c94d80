name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        # The slow targets run weekly, and on request.
        target: >-
          ${{ fromJSON(contains(fromJSON('["push", "pull_request"]'), github.event_name)
          && '["test", "test-parallel", "test-integrations", "test-backends", "test-mutants", "test-opencl", "test-xla"]'
          || '["test", "test-parallel", "test-integrations", "test-backends", "test-mutants", "test-opencl", "test-xla", "test-packages", "test-machines"]') }}
    env:
      # Set this repository variable to an index of torch's CPU builds, to skip gigabytes of CUDA.
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ matrix.target }}-${{ hashFiles('constraints.txt') }}
      - name: Install compilers and emulators
        if: matrix.target == 'test-machines'
        run: |
          sudo apt-get update -q
          sudo apt-get install -y -q clang libclang-rt-dev llvm g++-aarch64-linux-gnu qemu-user iproute2
      - uses: mamba-org/setup-micromamba@v2
        if: contains(fromJSON('["test-machines", "test-opencl", "test-xla"]'), matrix.target)
      - run: make "$TARGET"
        env:
          TARGET: ${{ matrix.target }}
