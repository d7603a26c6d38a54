name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  wheel:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make lint
      - run: pipx run build
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  test:
    needs: wheel
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2025, windows-11-arm]
    runs-on: ${{ matrix.os }}
    # On these two, not every dependency publishes a wheel.
    continue-on-error: ${{ matrix.os == 'macos-15-intel' || matrix.os == 'windows-11-arm' }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - name: Install the wheel
        run: >
          pip install --only-binary=:all: dist/*.whl
          opencv-python-headless onnxruntime hypothesis pytest pytest-xdist
      - name: Test the wheel, without the source beside it
        run: |
          rm -r cvdnn_onnx layers
          pytest -q -n auto
