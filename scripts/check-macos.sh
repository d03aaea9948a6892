#!/bin/bash
# Builds Weft on a Mac with Homebrew's packages, and checks it. No Mac has run this. All but brew also runs on Linux.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONPATH
folder=build/mac-check

[ "$(uname)" != Darwin ] || brew install --quiet cmake eigen googletest highway ninja nlohmann-json python

echo "== The C++ API's tests"
cmake -S . -B $folder -G Ninja --log-level=WARNING -DWEFT_TESTS=ON -DWEFT_UNITY=ON
cmake --build $folder -j "${JOBS:-4}" --target weft_api_tests
$folder/tests/cpp/weft_api_tests --gtest_brief=1

echo "== The package: ResNet-18 by both routes, and a quantised generate"
python=$folder/environment/bin/python
python3 -m venv $folder/environment
scripts/uv-install.sh $folder/environment --quiet expecttest numpy pytest scipy torchvision transformers
$python -m pip install --quiet --disable-pip-version-check --config-settings=build-dir=build/source .
$python -m torch_weft
$python tests/installed.py

echo "== The ops, against PyTorch's"
$python -m pytest -q tests/python/ops
echo "Weft works on this machine."
