#!/bin/bash
# Sets up GCC 12 for glibc 2.28, which PyTorch's own wheels need, in build/manylinux. Prints the compiler's path.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$PWD/build/manylinux
case $(uname -m) in
  x86_64) platform=linux-64 ;;
  *) platform=linux-aarch64 ;;
esac

if [ ! -x "$folder/c++" ]; then
  if ! command -v micromamba >/dev/null; then
    echo "The wheel's compiler comes from conda-forge, and micromamba was not found on PATH. Install it." >&2
    exit 1
  fi
  rm -rf "$folder"
  create() { micromamba create --yes --quiet --override-channels -c conda-forge -p "$@" >&2; }
  create "$folder/gcc" "gxx_impl_$platform=12" "sysroot_$platform=2.28"
  create "$folder/oldest" --no-deps "libstdcxx-ng=7" "libgcc-ng=7"

  # As manylinux's own compiler does: what the oldest C++ library has comes from the system's, which PyTorch uses too,
  # and only the newer parts are linked in.
  mkdir "$folder/lib"
  newer=("$folder"/gcc/lib/gcc/*/*/libstdc++.a)
  echo "INPUT(\"$folder/oldest/lib/libstdc++.so.6\" \"${newer[0]}\")" >"$folder/lib/libstdc++.so"
  compiler=("$folder"/gcc/bin/*-conda-linux-gnu-g++)
  printf '#!/bin/bash\nexec %q -L%q -Wl,--exclude-libs,ALL "$@"\n' "${compiler[0]}" "$folder/lib" >"$folder/c++"
  chmod +x "$folder/c++"
fi
echo "$folder/c++"
