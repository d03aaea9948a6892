"""Whether each GPU gets the right answers: in the C++ tests, and for whole models by each route."""

import itertools
import os
import re
import sys
from collections.abc import Sequence

from .build import ROOT, Build
from .jobs import Job, run_all
from .machine import Gpu
from .report import Report

# For WEFT_TEST_GPU_OPS. OpenCL's compilers are too slow for more than one call of each op.
_SHARE_OF_OPS = {"cuda": "all", "opencl": "1"}
_FILTER = "*EveryOpOnGpu*:*OpenClKernels*:OpenCl.*:On/Cuda.*/Gpu"
_MOST_NAMED = 20


def _shards(build: Build, gpu: Gpu, share: str, count: int) -> list[Job]:
    command: list[object] = [build.tests, f"--gtest_filter={os.environ.get('GTEST_FILTER', _FILTER)}"]
    settings = {"WEFT_TEST_GPU": str(gpu), "WEFT_TEST_GPU_OPS": share, "GTEST_TOTAL_SHARDS": str(count)}
    return [build.job(f"{gpu}, shard {i}", command, GTEST_SHARD_INDEX=str(i), **settings) for i in range(count)]


def summary_of(shards: Sequence[Job]) -> str:
    output = "\n".join(shard.output() for shard in shards)

    def marked(mark: str) -> set[str]:
        return set(re.findall(rf"^\[ *{mark} *\] ([\w/]+\.[\w/]+)", output, re.M))

    passed, skipped = marked("OK"), marked("SKIPPED")
    others = sorted(marked("RUN") - passed - skipped)
    named = f": {', '.join(others[:_MOST_NAMED])}" if others else ""
    return f"{len(passed)} passed, {len(skipped)} skipped, {len(others)} failed or did not end{named}"


def check_kernels(
    build: Build, gpus: Sequence[Gpu], beside: Sequence[Job], cores: int, deadline: float, report: Report
) -> None:
    shares = {gpu: os.environ.get("WEFT_TEST_GPU_OPS", _SHARE_OF_OPS[gpu.kind]) for gpu in gpus}
    shards = {gpu: _shards(build, gpu, share, 2 * cores) for gpu, share in shares.items()}
    # In turns, so that a device that hangs does not take all the time of the others.
    run_all([*beside, *itertools.chain(*zip(*shards.values(), strict=True))], cores, deadline)
    for gpu, jobs in shards.items():
        report.outcome(f"{gpu} with WEFT_TEST_GPU_OPS={shares[gpu]}, {summary_of(jobs)}", jobs)


def check_models(
    build: Build, gpus: Sequence[Gpu], workloads: Sequence[str], cores: int, deadline: float, report: Report
) -> None:
    jobs = [
        build.job(
            f"{workload}, {route}",
            [sys.executable, ROOT / "bench/agreement.py", workload, route.contender, route.device],
            OMP_NUM_THREADS="1",
            **route.settings(),
        )
        for gpu in gpus
        for workload in workloads
        for route in gpu.routes()
    ]
    run_all(jobs, cores, deadline)
    for job in jobs:
        report.outcome(job.name, [job])
