"""The weft device on the CUDA emulator. Settings are read once, so each script runs in a process of its own."""

import os

import pytest

from support import BUILD, ROOT, in_a_new_process

EMULATOR = BUILD / "tests" / "cpp" / "libweft_cuda_emulator.so"
needs_emulator = pytest.mark.skipif(not EMULATOR.exists(), reason="make test builds the emulator")


def on_the_emulator(script, **settings):
    return in_a_new_process(
        script,
        WEFT_DEVICES="cuda,cpu",
        WEFT_CUDA_LIBRARY=str(EMULATOR),
        WEFT_FALLBACK="error",
        PYTHONPATH=os.pathsep.join([str(ROOT / "python"), str(ROOT / "bench")]),
        **settings,
    )
