name: full

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  full:
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the tests take the releases from history
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Two CUDA builds of torch need the room.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: python dev.py tests-full
