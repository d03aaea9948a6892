"""Whether whole models get the right answers on each GPU, by each route."""

import sys
from collections.abc import Sequence

from .context import Context
from .jobs import Job, run_all
from .machine import Gpu, Route


def _job(context: Context, title: str, route: Route, module: str, *words: str) -> Job:
    command: list[object] = [sys.executable, "-m", f"gpu_check.{module}", *words]
    return context.build.job(title, command, OMP_NUM_THREADS="1", **route.settings())


def _steps(context: Context, route: Route, modes: Sequence[str]) -> list[Job]:
    words = (route.contender, route.device, *modes)
    return [
        _job(context, f"{workload}, {route}: {', '.join(modes)}", route, "modes", workload, *words)
        for workload in context.batches
    ]


def _run(context: Context, jobs: Sequence[Job], deadline: float) -> None:
    run_all(jobs, context.cores, deadline)
    for job in jobs:
        context.report.outcome(job.name, [job])


def _modes_of(gpu: Gpu, route: Route) -> list[str]:
    if gpu.kind != "cuda":
        return ["bfloat16"]
    # Only PyTorch's tensors have streams of their own. Without those, the weft device goes through the motions.
    return ["replay", "bfloat16", "tf32", *["side-stream"] * (route == gpu.routes()[0])]


def check_models(context: Context, deadline: float) -> None:
    routes = [route for gpu in context.machine.gpus for route in gpu.routes()]
    _run(context, [job for route in routes for job in _steps(context, route, ["float32"])], deadline)


def check_modes(context: Context, deadline: float) -> None:
    jobs = []
    for gpu in context.machine.gpus:
        for route in gpu.routes():
            jobs += _steps(context, route, _modes_of(gpu, route))
            jobs.append(_job(context, f"dropout, {route}", route, "dropout", route.contender, route.device))
    _run(context, jobs, deadline)
