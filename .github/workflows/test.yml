name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        session:
          [lint, types, docs, build, tests, tests-slow, tests-versions, tests-fresh,
           tests-cuda-simulated, tests-oldest-siblings, tests-trainers, retriever]
        python: ["3.11"]
        include:
          - { session: matrix-python(oldest), python: "3.10" }
          - { session: matrix-python(newest), python: "3.13" }
          - { session: tests-python-3.10, python: "3.10" }
          - { session: tests-python-3.11, python: "3.11" }
          - { session: tests-python-3.12, python: "3.12" }
          - { session: tests-python-3.13, python: "3.13" }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the tests take the releases from history
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python dev.py "${{ matrix.session }}"

  # Ranks there are fresh interpreters, which the whole suite would take hours to start.
  macos:
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python dev.py tests-python-3.11
      - run: python dev.py tests-fresh

  launchers:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends slurmctld slurmd slurm-client openmpi-bin mpich iproute2
      - run: sudo env "PATH=$PATH" python dev.py tests-launchers
