#!/bin/bash
# Gathers into .gpu-kit what `make gpu-check` needs and a GPU machine with no network may lack.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/apt-install.sh googletest libeigen3-dev libhwy-dev nlohmann-json3-dev ocl-icd-libopencl1
kit=.gpu-kit
rm -rf $kit
mkdir -p $kit/{include,opencl,python}
cp -RL /usr/include/{eigen3,hwy,nlohmann} $kit/include
cp -RL /usr/src/googletest/googletest $kit
rm -rf $kit/googletest/{samples,test}
cp -RL "$(.venv/bin/python -c 'import nanobind; print(nanobind.__path__[0])')" $kit/python

# A container often gets NVIDIA's OpenCL driver, but neither the loader nor the file that names the driver.
mkdir "$kit/opencl/$(uname -m)"
cp -L "/usr/lib/$(uname -m)-linux-gnu/libOpenCL.so.1" "$kit/opencl/$(uname -m)"
echo libnvidia-opencl.so.1 >$kit/opencl/nvidia.icd
du -sh $kit
