name: CI

on: [push, pull_request]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      # pip prefers the CPU build that it finds here. The default build brings several GB of CUDA
      # libraries, which .ci/run would install three times on a runner that is promised 14 GB.
      # Only the null GPU needs them, and the Makefile asks for that build exactly.
      PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11" # the one that constraints.txt is tested with
          cache: pip
          cache-dependency-path: |
            Makefile
            constraints.txt
            pyproject.toml
      # Ubuntu gives an unprivileged user namespace no capabilities, so it could make no network.
      - name: Allow the namespaces of the two-host tests
        run: sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
