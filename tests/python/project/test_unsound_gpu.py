"""`make gpu-check` fails on a GPU that gives wrong results and no error. Each is the emulator with one call spoilt."""

import os
import subprocess
import sys

import pytest

from support import ROOT, output_of, slow
from support.emulator import EMULATOR

PREAMBLE = """
#include <dlfcn.h>
#define SOUND(name) ((decltype(&name))dlsym(dlopen(EMULATOR, RTLD_NOW), #name))
typedef void* P;
typedef unsigned U;
"""
LOSES_THE_LAST_BLOCK = """
int cuLaunchKernel(P kernel, U x, U y, U z, U a, U b, U c, U shared, P stream, P arguments, P extra) {
  return SOUND(cuLaunchKernel)(kernel, x > 1 ? x - 1 : x, y, z, a, b, c, shared, stream, arguments, extra);
}"""
MULTIPLIES_A_THOUSANDTH_TOO_HIGH = """
int cublasLtMatmul(P handle, P product, float* alpha, P a, P as, P b, P bs, P beta, P c, P cs, P d, P ds, P algorithm,
                   P workspace, unsigned long bytes, P stream) {
  float more = *alpha * 1.001f;
  return SOUND(cublasLtMatmul)(handle, product, &more, a, as, b, bs, beta, c, cs, d, ds, algorithm, workspace, bytes,
                               stream);
}"""
STOPS_REPLAYING = """
int cuGraphLaunch(P graph, P stream) {
  static int launches = 0;
  return ++launches > 4 ? 0 : SOUND(cuGraphLaunch)(graph, stream);
}"""


@slow
@pytest.mark.parametrize(
    ("fault", "part", "words"),
    [
        pytest.param(LOSES_THE_LAST_BLOCK, "kernels", "[  FAILED  ] Gpu/OpenClKernels.", id="launch"),
        pytest.param(MULTIPLIES_A_THOUSANDTH_TOO_HIGH, "models", "float32: logits is off", id="product"),
        pytest.param(STOPS_REPLAYING, "modes", "replay: logits is off", id="graph"),
    ],
)
def test_the_check_fails(tmp_path, fault, part, words):
    source, library = tmp_path / "unsound.cpp", tmp_path / "unsound.so"
    source.write_text(f'#define EMULATOR "{EMULATOR}"\n{PREAMBLE}\nextern "C" {fault}')
    # Every other call is found in the library that it depends on.
    output_of(["c++", "-shared", "-fPIC", source, "-Wl,--no-as-needed", EMULATOR, "-o", library])
    options = ["--emulator", f"--library={library}", "--workloads=small_resnet/infer", f"--report={tmp_path}"]
    done = subprocess.run(
        [sys.executable, "-m", "gpu_check", part, *options, f"--jobs={os.environ.get('JOBS', os.cpu_count())}"],
        env={**os.environ, "PYTHONPATH": str(ROOT / "bench"), "WEFT_TEST_FULL": ""},
        capture_output=True,
    )
    assert done.returncode == 1
    assert words in (tmp_path / "failures.txt").read_text()
