name: gpu

# Never on pull requests: a self-hosted runner must not run strangers' code.
on:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cuda:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: nvidia-smi # so that a runner without a GPU fails instead of skipping
      - run: python dev.py tests-cuda
