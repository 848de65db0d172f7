name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: Linux, runner: ubuntu-24.04, python: "3.11" }
          - { name: macOS on Apple silicon, runner: macos-15, python: "3.12" }
    env:
      CCACHE_DIR: ${{ github.workspace }}/build/ccache
      CCACHE_MAXSIZE: 500M
    steps:
      - uses: actions/checkout@v4
        with:
          # The schema is checked against each of its earlier commits.
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v4
        with:
          path: build/ccache
          key: ccache-${{ matrix.runner }}-${{ github.sha }}
          restore-keys: ccache-${{ matrix.runner }}-

      - run: make build
      - name: Check that MLX is on Metal
        # Otherwise the mlx device's tests would pass on MLX's CPU, and say nothing of Metal.
        if: runner.os == 'macOS'
        run: .venv/bin/python -c 'import envoi; assert envoi.devices()[0] == "mlx", envoi.devices()'
      - run: make test
        if: ${{ !cancelled() }}
      - run: make test-install
        if: ${{ !cancelled() }}
      - run: make lint
        if: ${{ !cancelled() && runner.os == 'Linux' }}
