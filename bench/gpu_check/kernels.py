"""Runs the project's own tests of GPUs on each GPU."""

import itertools
import os
import re
import sys
from collections.abc import Sequence

from .build import ROOT
from .context import Context
from .jobs import Job, run_all
from .machine import Gpu

# WEFT_TEST_GPU_OPS and WEFT_TEST_GPU_PROGRAMS. OpenCL's compilers are too slow for more than one call of each op.
_AMOUNTS = {"cuda": ("all", "500"), "opencl": ("1", "32"), "emulator": ("24", "32")}
_MOST_NAMED = 20


def _groups(context: Context, gpu: Gpu) -> dict[str, dict[str, str]]:
    """The settings of each group of C++ tests, by its title. The most informative come first."""

    def amount(variable: str, usual: str) -> dict[str, str]:
        return {variable: os.environ.get(variable, usual)}

    ops, programs = _AMOUNTS["emulator" if context.build.is_emulated else gpu.kind]
    groups: list[tuple[str, str, dict[str, str]]] = [
        ("the device and each family of kernels", "*OpenClKernels*:OpenCl.*", {}),
        ("every op", "*EveryOpOnGpu*", amount("WEFT_TEST_GPU_OPS", ops)),
        ("random programs", "*RandomProgramsOnGpu*", amount("WEFT_TEST_GPU_PROGRAMS", programs)),
    ]
    if gpu == context.machine.first_of("cuda"):
        groups.insert(0, ("cuBLASLt, cuDNN and graphs", "On/Cuda.*/Gpu", {}))
    return {
        " with ".join([title, *map("=".join, settings.items())]): {"GTEST_FILTER": pattern, **settings}
        for title, pattern, settings in groups
    }


def _shards(context: Context, gpu: Gpu, settings: dict[str, str]) -> list[Job]:
    count = 2 * context.cores
    settings = {**settings, "WEFT_TEST_GPU": str(gpu), "GTEST_TOTAL_SHARDS": str(count)}
    return [
        context.build.job(f"{gpu}, shard {i}", [context.build.tests], GTEST_SHARD_INDEX=str(i), **settings)
        for i in range(count)
    ]


def _marked(mark: str, shards: Sequence[Job]) -> set[str]:
    return set(re.findall(rf"^\[ *{mark} *\] ([\w/]+\.[\w/]+)", "\n".join(shard.output() for shard in shards), re.M))


def summary_of(shards: Sequence[Job]) -> str:
    passed, skipped = _marked("OK", shards), _marked("SKIPPED", shards)
    others = sorted(_marked("RUN", shards) - passed - skipped)
    named = f": {', '.join(others[:_MOST_NAMED])}" if others else ""
    return f"{len(passed)} passed, {len(skipped)} skipped, {len(others)} failed or did not end{named}"


def check_kernels(context: Context, deadline: float) -> None:
    report, first = context.report, context.machine.first_of("cuda")
    groups = [
        {f"{gpu}, {title}": _shards(context, gpu, settings) for title, settings in _groups(context, gpu).items()}
        for gpu in context.machine.gpus
    ]
    # It names its own devices, and expects no GPU where PyTorch sees none.
    command: list[object] = [sys.executable, "-m", "pytest", "-v", ROOT / "tests/python/compile/test_cuda.py"]
    pytest = context.build.job("test_cuda.py", command, WEFT_CUDA_LIBRARY="")
    # In turns, so that a device that hangs does not take all the time of the others.
    turns = itertools.zip_longest(*(itertools.chain(*group.values()) for group in groups))
    run_all([pytest] * (first is not None) + list(filter(None, itertools.chain(*turns))), context.cores, deadline)

    for title, shards in itertools.chain(*(group.items() for group in groups)):
        if all(shard.state == "passed" for shard in shards) and not _marked("OK", shards):
            report.fail(f"{title}: no test ran, {summary_of(shards)}")
        else:
            report.outcome(f"{title}: {summary_of(shards)}", shards)
    if first is not None:
        counts = re.findall(r"^=+ (\d+ \w+.*) in ", pytest.output(), re.M)
        report.outcome(": ".join([pytest.name, *counts]), [pytest])
        if first.holds_pytorchs_tensors and "::test_on_a_gpu SKIPPED" in pytest.output():
            report.fail("test_cuda.py skipped its test on a GPU")
