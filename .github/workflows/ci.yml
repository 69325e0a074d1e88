name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]
  schedule:
    - cron: "17 5 * * 1" # Dask releases every month.

permissions:
  contents: read

jobs:
  schedulers:
    name: Lint, types, manual and real schedulers
    runs-on: ubuntu-latest
    timeout-minutes: 40
    container:
      image: python:3.11-bookworm # The test beds install Debian's packages.
      options: --privileged --init # They make namespaces.
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run

  versions:
    name: Python ${{ matrix.python }}, ${{ matrix.oldest && 'oldest' || 'newest' }} dependencies
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", oldest: "1" }
          - { python: "3.14", oldest: "" }
    env:
      OLDEST: ${{ matrix.oldest }}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2 # As most users have it, with the newest OpenSSL.
        with:
          environment-name: python
          create-args: -c conda-forge python=${{ matrix.python }} pip
      - run: scripts/test
        shell: bash -el {0}

  dask-main:
    name: Dask's development version
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.x"
      - run: scripts/setup
      # Each pins the other's released version, so their dependencies are left as they are.
      - run: >-
          .venv/bin/python -m pip install --no-deps --force-reinstall
          git+https://github.com/dask/dask git+https://github.com/dask/distributed
      - run: .venv/bin/python -m pytest --ignore tests/packaging

  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.x"
      - run: pip install hatchling twine
      - run: python scripts/build.py
      - run: twine check --strict dist/*
      - name: The tag is the version
        if: github.ref_type == 'tag'
        run: test -f "dist/jobqueue_core-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  publish:
    if: github.ref_type == 'tag'
    needs: [schedulers, versions, build]
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write # Trusted publishing, so there is no token to store.
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
