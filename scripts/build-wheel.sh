#!/bin/bash
# Builds the manylinux wheel for this machine's architecture, with every vector target.
# usage: build-wheel.sh PYTHON FOLDER
set -euo pipefail
cd "$(dirname "$0")/.."
if ! python=$(command -v "$1"); then
  echo "got the Python '$1', expected a program on PATH or a path to one" >&2
  exit 2
fi
CXX=$(scripts/manylinux-compiler.sh)
export CXX
unset PYTHONPATH
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$python" -m venv "$scratch/builder"
rm -rf build/wheel
headers=$PWD/build/wheel/python-headers
scripts/python-headers.sh "$python" "$headers"
echo "Building the engine"
"$scratch/builder/bin/pip" wheel --quiet --disable-pip-version-check --no-deps --wheel-dir "$scratch" \
  --config-settings=build-dir=build/wheel --config-settings=cmake.define.Python_INCLUDE_DIR="$headers" .
scripts/finish-wheel.sh "$python" "$scratch"/*.whl "$2"
