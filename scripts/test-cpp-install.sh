#!/bin/bash
# Installs the C++ library, and builds and runs the README's example in a project outside the checkout.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cmake -S . -B build/cpp -G Ninja --log-level=WARNING
cmake --build build/cpp -j "${JOBS:-$(nproc)}"
cmake --install build/cpp --strip --prefix "$scratch/prefix" >/dev/null

mkdir "$scratch/project"
python3 tests/python/support/doc_blocks.py README.md cpp >"$scratch/project/main.cpp"
python3 tests/python/support/doc_blocks.py README.md cmake >"$scratch/project/CMakeLists.txt"
cd "$scratch/project"
cmake -S . -B build -G Ninja --log-level=WARNING -DCMAKE_PREFIX_PATH="$scratch/prefix"
cmake --build build
build/fit | tee output
[[ $(<output) = "float32[1, 2] {2, -3}" ]] || { echo "The example did not find its weights." >&2 && exit 1; }

library=$(find "$scratch/prefix" -name 'libweft.so.*' -type l)
linked=$(ldd build/fit)
grep -qF "$library" <<<"$linked" || { echo "The example does not use the installed library." >&2 && exit 1; }
# Names alone, since a random address may spell c10.
if awk '{ print $1 }' <<<"$linked" | grep -iE 'python|torch|c10'; then
  echo "The example links Python or libtorch." >&2
  exit 1
fi
bytes=$(stat -L -c %s "$library")
[ "$bytes" -lt 25000000 ] || { echo "The stripped library has $bytes bytes, expected under 25 MB." >&2 && exit 1; }
echo "The installed C++ library works, and has $bytes bytes."
