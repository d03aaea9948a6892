#!/bin/bash
# Runs every op, the kernel tests, random programs and training steps on the CUDA emulator: with its libraries, and then
# with generated kernels alone.
# usage: test-cuda-emulated.sh BUILD_FOLDER
set -euo pipefail
tests=$(realpath "$1")/tests/cpp
cd "$(dirname "$0")/.."
export WEFT_TEST_FULL=1
for without in "" cublas,cudnn; do
  WEFT_CUDA_LIBRARY=$tests/libweft_cuda_emulator.so WEFT_CUDA_WITHOUT=$without WEFT_TEST_GPU=cuda:0 \
    WEFT_TEST_GPU_OPS=all WEFT_TEST_GPU_PROGRAMS=500 scripts/run-shards.sh "$tests/weft_tests" --gtest_brief=1 \
    --gtest_filter='*OnGpu.*:*OpenCl*'
done
.venv/bin/python -m pytest -q tests/python/device/test_cuda_emulator.py
