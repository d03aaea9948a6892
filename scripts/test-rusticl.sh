#!/bin/bash
# Runs generated kernels and a training step on rusticl, Mesa's OpenCL, with llvmpipe as its device.
# usage: test-rusticl.sh WEFT_TESTS [GTEST_FILTER]    With a filter, it runs nothing else.
set -euo pipefail
tests=$(realpath "$1")
cd "$(dirname "$0")/.."
scripts/unpack-rusticl.sh
unset WEFT_TEST_FULL WEFT_TEST_GPU
libraries=$PWD/build/rusticl/usr/lib/$(uname -m)-linux-gnu
export OCL_ICD_VENDORS=$libraries/libRusticlOpenCL.so.1 RUSTICL_ENABLE=llvmpipe WEFT_TEST_GPU_NAME=rusticl
export MESA_SHADER_CACHE_DIR=$PWD/build/rusticl/cache WEFT_TEST_GPU_OPS=${WEFT_TEST_GPU_OPS:-1}

# It needs Debian 13's C library, and so that one's loader.
loader=("$libraries"/ld-linux-*.so.? --library-path "$libraries")
scripts/run-shards.sh "${loader[@]}" "$tests" --gtest_brief=1 \
  --gtest_filter="${2:-Gpu/OpenClKernels.*:OpenCl.*:*EveryOpOnGpu*}"
[ $# = 1 ] || exit 0

# The test starts sys.executable, so that is made a script which uses the loader too, in a twin of .venv.
twin=$(mktemp -d)
trap 'rm -rf "$twin"' EXIT
mkdir "$twin/bin"
ln -s "$PWD"/.venv/{lib,pyvenv.cfg} "$twin"
printf '#!/bin/bash\nexec %s "$@"\n' "$(printf '%q ' "${loader[@]}" --argv0 "$twin/bin/python" "$PWD/.venv/bin/python")" \
  >"$twin/bin/python"
chmod +x "$twin/bin/python"
"$twin/bin/python" -m pytest -q \
  'tests/python/device/test_opencl.py::test_a_compiled_training_step_copies_nothing_and_waits_only_to_be_read[small_resnet/train-4-0.05]'
