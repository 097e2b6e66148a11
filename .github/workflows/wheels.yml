# Builds the wheels and runs the demo from each, as [tool.cibuildwheel] in pyproject.toml says.
# They are kept as artifacts of the workflow, and are not published.
name: Wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]
  pull_request:
    paths: [.github/workflows/wheels.yml, CMakeLists.txt, cmake/**, pyproject.toml]

permissions:
  contents: read

jobs:
  wheel:
    name: ${{ matrix.python }} on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        python: [cp310, cp311, cp312, cp313, cp314, cp315]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: pipx run --spec 'cibuildwheel>=4.4.0' cibuildwheel --output-dir dist
        env:
          CIBW_BUILD: ${{ matrix.python }}-manylinux_*
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}-${{ matrix.runner }}
          path: dist/*.whl
          if-no-files-found: error
