#!/bin/bash
# Adds the device's shim to a wheel, built for the oldest PyTorch that Weft takes and for the newest, and audits it.
# No Mac has run it.
# usage: finish-wheel.sh PYTHON WHEEL FOLDER
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
! command -v ccache >/dev/null || export CCACHE_DIR=${CCACHE_DIR:-$(ccache --get-config cache_dir)}

"$1" -m venv --without-pip "$scratch/tools"
scripts/uv-install.sh "$scratch/tools" --quiet wheel "auditwheel; sys_platform == 'linux'" "patchelf; sys_platform == 'linux'"
PATH=$PATH:$scratch/tools/bin
"$scratch/tools/bin/wheel" unpack --dest "$scratch/unpacked" "$2" >/dev/null
site=$(echo "$scratch"/unpacked/*)

# At one path each time, so that ccache knows PyTorch's headers.
environment=build/wheel/pytorch
oldest=$(scripts/oldest-pytorch.sh)
for torch in "$oldest" torch; do
  "$1" -m venv --clear --without-pip $environment
  scripts/uv-install.sh $environment --quiet "$torch" numpy
  # With a cache of its own, since the usual one may hold another compiler's build.
  PYTHONPATH=$site XDG_CACHE_HOME=$scratch/cache $environment/bin/python -B - <<'END'
import shutil
from torch_weft._device import build, shim

build.PACKAGED.mkdir(exist_ok=True)
shutil.copy(shim.load(), build.Shim().packaged)
END
done
rm -rf $environment

package=$site/torch_weft
mkdir -p "$3"
if [ "$(uname)" = Darwin ]; then
  "$scratch/tools/bin/wheel" pack --dest-dir "$3" "$site"
  exit 0
fi
# The compiler may have added its own folder as a run path. A shim finds its libraries among those that are loaded.
strip --strip-unneeded "$package"/_device/shims/*.so
"$scratch/tools/bin/patchelf" --remove-rpath "$package"/lib*.so "$package"/_device/shims/*.so
# shellcheck disable=SC2016
"$scratch/tools/bin/patchelf" --force-rpath --set-rpath '$ORIGIN' "$package"/_native*.so
"$scratch/tools/bin/wheel" pack --dest-dir "$scratch" "$site" >/dev/null
"$scratch/tools/bin/auditwheel" repair --plat "manylinux_2_28_$(uname -m)" --only-plat --wheel-dir "$3" \
  --exclude libc10.so --exclude libtorch_cpu.so --exclude libweft_private.so "$scratch"/*.whl
