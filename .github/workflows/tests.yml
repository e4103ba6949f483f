name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: Linux, os: ubuntu-latest, run: .ci/run }
          - { name: Lower bounds, os: ubuntu-latest, run: make test-lowest }
          - { name: macOS, os: macos-latest, run: make demo test }
          - name: Windows
            os: windows-latest
            # Those two files kill processes by signals that Windows lacks.
            run: >-
              python -m pip install --editable ".[dev]" && spotfuse demo && pytest -n 2 tests
              --ignore tests/engine/inference/test_checkpoints.py
              --ignore tests/engine/inference/test_sharding.py
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ${{ matrix.run }}
        shell: bash
        env:
          PIP_CONSTRAINT: ${{ github.workspace }}/.ci/constraints.txt
