#!/bin/bash
# Runs the engine's tests in the builds that `make test` leaves out.
# usage: test-engine-full.sh [sanitized|threaded|emulated] [GTEST_OPTION...]    By default all.
#   sanitized  under AddressSanitizer and UBSan, on every vector target that this machine has
#   threaded   those that use several threads, under ThreadSanitizer
#   emulated   cross-built for the other of x86-64 and aarch64, under qemu-user
set -euo pipefail
cd "$(dirname "$0")/.."
jobs=${JOBS:-$(nproc)}
modes=(sanitized threaded emulated)
if [[ " ${modes[*]} " = *" ${1:-none} "* ]]; then
  modes=("$1")
  shift
fi
test_options=("$@")
programs=(weft_tests weft_api_tests)
# Otherwise debug information ties each cached object to this checkout's path.
export CCACHE_NOHASHDIR=1
# The whole sweeps have run in the plain build, and would take many times as long in these.
unset WEFT_TEST_FULL

# usage: build FOLDER CMAKE_OPTION...
build() {
  cmake -S . -B "$1" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None -DWEFT_TESTS=ON -DWEFT_UNITY=ON "${@:2}"
  cmake --build "$1" -j "$jobs" --target "${programs[@]}" -- -k 0
}

# usage: run_shards FOLDER [EMULATOR...]
run_shards() {
  local program
  for program in "${programs[@]}"; do
    scripts/run-shards.sh "${@:2}" "$1/tests/cpp/$program" --gtest_brief=1 "${test_options[@]}"
  done
}

# Optimising instrumented code takes four times as long as compiling it, so only the files where the tests spend their
# time are optimised. Clang needs about half of GCC's time.
# usage: build_instrumented FOLDER FLAGS CMAKE_OPTION...
build_instrumented() {
  scripts/apt-install.sh clang libclang-rt-dev libgtest-dev
  local hot=(src/devices/cpu/kernels/gemm/micro_kernels.cpp src/ops/reference/{dense,products,windows}.cpp)
  build "$1" -DCMAKE_CXX_COMPILER=clang++ -DWEFT_HOT_SOURCES="$(IFS=';' && echo "${hot[*]}")" \
    -DCMAKE_CXX_FLAGS="-g1 $2" "${@:3}"
}

sanitized() {
  build_instrumented build/sanitized "-D_GLIBCXX_ASSERTIONS -fsanitize=address,undefined -fno-sanitize-recover=all" \
    -DWEFT_HOT_FOLDERS="core;graph;passes;ops_builder;ops_reference"
  WEFT_TEST_PROGRAMS=${WEFT_TEST_PROGRAMS:-10000 1000} ASAN_OPTIONS=allocator_may_return_null=1 \
    UBSAN_OPTIONS=print_stacktrace=1 run_shards build/sanitized
}

# One vector target serves, since they share out work alike.
threaded() {
  local target=NEON
  [ "$(uname -m)" = aarch64 ] || target=AVX2
  build_instrumented build/threaded -fsanitize=thread -DWEFT_TARGETS=$target
  # Clang 14's ThreadSanitizer cannot map its memory under the address randomisation of recent kernels.
  GTEST_FILTER='*Thread*:RandomGraphs.*:RandomPrograms.*:Regions*' TSAN_OPTIONS=halt_on_error=1 \
    WEFT_TEST_PROGRAMS="20000 200" run_shards build/threaded setarch --addr-no-randomize
}

emulated() {
  local other=aarch64 targets=NEON
  [ "$(uname -m)" != aarch64 ] || other=x86_64 targets="AVX2;SSSE3" # qemu has no AVX-512
  scripts/apt-install.sh "g++-${other/_/-}-linux-gnu" googletest qemu-user
  build build/emulated -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=$other -DWEFT_TARGETS="$targets" \
    -DCMAKE_CXX_COMPILER=$other-linux-gnu-g++ -DCMAKE_CXX_FLAGS=-O1 -DWEFT_GTEST_SOURCE=/usr/src/googletest/googletest
  # Those left out test the parser, the gradient rules and the GPU generator, which are the same on every architecture.
  GTEST_FILTER='-*SerializeFuzz*:*EveryGradient*:Split.*:GpuGenerator.*' WEFT_TEST_PROGRAMS="30000 100" \
    run_shards build/emulated qemu-$other -L /usr/$other-linux-gnu
}

scripts/apt-install.sh ccache cmake libeigen3-dev libhwy-dev ninja-build nlohmann-json3-dev
for mode in "${modes[@]}"; do
  echo "The engine's tests, $mode"
  $mode
done
