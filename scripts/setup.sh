#!/bin/bash
# Installs the system packages, and leaves .venv with the Python packages and this checkout's entry point.
# With VENV set to an existing environment, .venv links to it, and the PyTorch that it has is kept.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(ca-certificates ccache cmake dataset-fashion-mnist g++ libeigen3-dev libgtest-dev libhwy-dev ninja-build nlohmann-json3-dev zlib1g-dev)
packages+=(ocl-icd-libopencl1 opencl-c-headers pocl-opencl-icd) # to test the GPU kernels without a GPU
case "$(command -v python3 || true)" in
  "" | /usr/bin/python3 | /bin/python3) packages+=(python3-dev python3-venv) ;;
esac
scripts/apt-install.sh "${packages[@]}"

if [ -n "${VENV:-}" ] && ! [ "$VENV" -ef .venv ]; then
  if [ ! -x "$VENV/bin/python" ]; then
    echo "VENV is $VENV, expected a Python environment that has bin/python" >&2
    exit 1
  elif [ -e .venv ] && [ ! -L .venv ]; then
    echo "VENV is $VENV, but .venv is already an environment of its own; remove it first" >&2
    exit 1
  fi
  ln -sfn "$(realpath "$VENV")" .venv
fi
[ -x .venv/bin/python ] || python3 -m venv .venv

stamp=.venv/.weft-setup
state=$({ pwd -P && cat pyproject.toml requirements-dev.txt && grep '^project(' CMakeLists.txt; } | sha256sum)
[ "$(cat $stamp 2>/dev/null)" != "$state" ] || exit 0

mkdir -p build
.venv/bin/python - >build/constraints.txt <<'END'
from importlib import metadata
for found in metadata.distributions(name="torch"):
    print(f"torch=={found.version}")
END
echo "Installing the Python packages in .venv (PyTorch takes several GB)"
scripts/uv-install.sh .venv --requirement requirements-dev.txt --constraint build/constraints.txt --compile-bytecode
# Only the entry point and a path to python/, since `make build` compiles the engine, once, for the tests too. An
# editable install would add an import hook, which hides other checkouts and installed copies even from PYTHONPATH.
scripts/uv-install.sh .venv --no-deps --no-build-isolation --reinstall-package torch-weft . \
  --config-setting wheel.cmake=false --config-setting wheel.py-api=py3 --config-setting 'wheel.exclude=torch_weft/**'
site_packages=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
echo "$PWD/python" >"$site_packages/torch_weft.pth"
echo "$state" >$stamp
