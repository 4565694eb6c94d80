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
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        # The slow targets run weekly, and on request.
        target: >-
          ${{ fromJSON(contains(fromJSON('["push", "pull_request"]'), github.event_name)
          && '["test", "test-docs", "test-parallel", "test-integrations", "test-backends", "test-mutants", "test-opencl",
          "test-xla", "test-vulkan", "test-windows-short"]'
          || '["test", "test-docs", "test-parallel", "test-integrations", "test-backends", "test-mutants", "test-opencl",
          "test-xla", "test-vulkan", "test-windows", "test-packages", "test-machines", "test-arm", "test-newest"]') }}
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
        if: contains(fromJSON('["test-machines", "test-arm"]'), matrix.target)
        run: |
          sudo apt-get update -q
          sudo apt-get install -y -q clang libclang-rt-dev llvm g++-aarch64-linux-gnu qemu-user iproute2
      - name: Install Wine
        if: startsWith(matrix.target, 'test-windows')
        run: |
          sudo apt-get update -q
          sudo apt-get install -y -q --no-install-recommends wine wine64
      - uses: mamba-org/setup-micromamba@v2
      - run: make "$TARGET"
        env:
          TARGET: ${{ matrix.target }}
