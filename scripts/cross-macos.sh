#!/bin/bash
# Compiles and links the engine, the C++ examples and the bindings for Apple silicon, with zig. Nothing is run.
# usage: cross-macos.sh [quick]    The quick form does not optimise, and leaves out the API's tests and the shim.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=build/macos type=Release flags="" targets=(weft_examples _native weft_api_tests)
[ $# = 0 ] || folder=build/macos-quick type=None flags=-O0 targets=(weft_examples _native)
package() { .venv/bin/python -c "import importlib.util; print(importlib.util.find_spec('$1').submodule_search_locations[0])"; }

scripts/apt-install.sh googletest
tools=$PWD/$folder/tools
mkdir -p "$tools"
zig=$(package ziglang)/zig
# As with Apple's driver, C++20 does not turn modules on: with them, the system's <math.h> hides most of <float.h>.
# zig's linker makes no bundles, and cannot read nanobind's file of the symbols that Python will supply.
cat >"$tools/c++" <<END
#!/bin/bash
set -- "\${@/#-bundle/-shared}"
exec "$zig" c++ -target aarch64-macos.14.0 -mcpu=apple_m1 -g0 -fno-sanitize=all -Xclang -fno-cxx-modules \\
  "\${@/#-Wl,@*darwin-ld-cpython.sym/-Wl,-undefined,dynamic_lookup}"
END
for tool in ar ranlib; do
  printf '#!/bin/bash\nexec %q %s "$@"\n' "$zig" $tool >"$tools/$tool"
done
chmod +x "$tools"/{c++,ar,ranlib}

# macOS has zlib, and zig has its header. This stub stands for the library, as one does in Apple's SDK.
cat >"$tools/libz.tbd" <<'END'
--- !tapi-tbd
tbd-version: 4
targets: [ arm64-macos ]
install-name: '/usr/lib/libz.1.dylib'
exports:
  - targets: [ arm64-macos ]
    symbols: [ _gzclose, _gzopen, _gzread ]
...
END

# The host's Python headers serve, since both systems are LP64.
scripts/python-headers.sh .venv/bin/python "$tools/python"

cmake -S . -B $folder -G Ninja --log-level=ERROR -DCMAKE_BUILD_TYPE=$type -DCMAKE_CXX_FLAGS="$flags" \
  -DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_SYSTEM_VERSION=23.0.0 -DCMAKE_SYSTEM_PROCESSOR=arm64 \
  -DCMAKE_CXX_COMPILER="$tools/c++" -DCMAKE_AR="$tools/ar" -DCMAKE_RANLIB="$tools/ranlib" \
  -DCMAKE_INSTALL_NAME_TOOL=/bin/false -DZLIB_LIBRARY="$tools/libz.tbd" -DZLIB_INCLUDE_DIR="$tools" \
  -DPython_EXECUTABLE="$PWD/.venv/bin/python" -DPython_INCLUDE_DIR="$tools/python" \
  -DWEFT_PYTHON=ON -DWEFT_TESTS=ON -DWEFT_UNITY=ON -DWEFT_GTEST_SOURCE=/usr/src/googletest/googletest
cmake --build $folder -j "${JOBS:-$(nproc)}" --target "${targets[@]}" -- -k 0

if [ $# = 0 ]; then
  echo "Compiling the device's shim, with the headers of the host's PyTorch"
  torch=$(package torch)/include
  # As _device/build.py does, which cannot be imported without an engine built for the host.
  printf '#include "%s"\n' python/shim/*.cpp python/bindings/openmp.cpp >$folder/shim.cpp
  "$tools/c++" -std=c++20 -O0 -I. -Iinclude -Isrc -Ipython/bindings -isystem "$torch" \
    -isystem "$torch/torch/csrc/api/include" -c $folder/shim.cpp -o $folder/shim.o
fi

for built in $folder/src/libweft.dylib $folder/examples/weft_example_* $folder/python/bindings/{*.dylib,_native*.so}; do
  # The magic number of 64-bit Mach-O, and the processor type of arm64.
  [ "$(od -An -N8 -tx4 "$built")" = " feedfacf 0100000c" ] || { echo "$built is not for arm64 macOS." >&2 && exit 1; }
  echo "arm64 Mach-O: $built"
done
