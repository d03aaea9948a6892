#!/bin/bash
# Installs Weft into new environments, and runs tests/installed.py in each:
#   - the wheel, with no compiler and a home that cannot be written, beside the oldest PyTorch and the newest
#   - the last commit, from git, beside the same two
#   - the stable ABI's wheel, in a later Python than it was built for, on the oldest glibc and C++ library that it takes
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
environment=$scratch/environment
unset PYTHONPATH
CCACHE_DIR=$(ccache --get-config cache_dir)
export CCACHE_DIR PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# usage: new_environment PYTHON TORCH
new_environment() {
  "$1" -m venv --clear "$environment"
  scripts/uv-install.sh "$environment" --quiet "$2" torchvision transformers
}

# Not even root can write to /proc.
bare() { env -u CXX -u XDG_CACHE_HOME PATH="$environment/bin" HOME=/proc "$@"; }

install_wheel() {
  local start=$EPOCHREALTIME
  bare pip install --quiet --no-cache-dir --no-index "$1"
  awk -v name="${1##*/}" "BEGIN { printf \"Installed %s in %.1f s\n\", name, $EPOCHREALTIME - $start }"
}

scripts/build-wheel.sh .venv/bin/python "$scratch/wheel"
oldest=$(scripts/oldest-pytorch.sh)
for torch in "$oldest" torch; do
  new_environment .venv/bin/python "$torch"
  install_wheel "$scratch"/wheel/*.whl
  bare python tests/installed.py
  "$environment/bin/pip" uninstall --quiet --yes torch-weft

  echo "Installing from git"
  before=$("$environment/bin/pip" freeze)
  "$environment/bin/pip" install --quiet --config-settings=build-dir=build/source "git+file://$checkout"
  [ "$("$environment/bin/pip" freeze --exclude torch-weft)" = "$before" ] || { echo "It changed other packages." >&2 && exit 1; }
  XDG_CACHE_HOME=$scratch/cache "$environment/bin/python" tests/installed.py
done

for version in 3.12 3.14; do
  micromamba create --yes --quiet --override-channels -c conda-forge -p "$scratch/$version" "python=$version"
done
scripts/build-wheel.sh "$scratch/3.12/bin/python" "$scratch/stable"
new_environment "$scratch/3.14/bin/python" torch
install_wheel "$scratch"/stable/*-cp312-abi3-manylinux_2_28_*.whl
sysroot=$(echo "$checkout"/build/manylinux/gcc/*-conda-linux-gnu/sysroot)
runtime=$checkout/build/manylinux/oldest/lib
echo "On glibc 2.28"
bare LD_PRELOAD="$runtime/libstdc++.so.6 $runtime/libgcc_s.so.1" \
  "$sysroot"/lib64/ld-linux-*.so.? --library-path "$sysroot/lib64:$sysroot/usr/lib64" \
  "$environment/bin/python" tests/installed.py
