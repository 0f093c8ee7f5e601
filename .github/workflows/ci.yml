name: CI

on:
  push:
    branches: [main]
  pull_request:
  # A run that is started by hand adds the release check.
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  all:
    name: Lints, tests and extras
    runs-on: ubuntu-24.04
    # As root on Debian, .ci/run installs its own tools.
    container: rust:bookworm
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - name: Prepare
        run: |
          git config --global --add safe.directory "$PWD"
          rustup component add clippy rustfmt
          apt-get update -qq
          apt-get install -qq -y --no-install-recommends python3-venv
      - run: .ci/run --strict
      - if: github.event_name == 'workflow_dispatch'
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - if: github.event_name == 'workflow_dispatch'
        run: checks/release --strict

  tests:
    name: Tests on ${{ matrix.system }}
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install stable --profile minimal --no-self-update
      - run: cargo +stable test --locked --no-fail-fast
