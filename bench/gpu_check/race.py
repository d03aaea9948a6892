"""Times whole models on the first GPU of each kind, by each route and under PyTorch."""

import statistics
from collections.abc import Sequence

import worker

from .context import Context
from .jobs import Job
from .machine import Route
from .turns import TIMED_SECONDS, median_steps

RIVALS = ("eager", "eager-channels-last", "inductor")
# Past the steps in which allocators settle and CUDA graphs are captured.
_WARM_UP_STEPS = 10

Entry = tuple[str, Route]


def table_of(seconds: dict[Entry, float], workloads: Sequence[str], routes: Sequence[Route]) -> list[list[str]]:
    def speed_over(rivals: Sequence[str], workload: str, route: Route) -> float | None:
        times = [seconds[name, other] for name, other in seconds if name == workload and other.contender in rivals]
        return min(times) / seconds[workload, route] if times and (workload, route) in seconds else None

    def mean_speed_over(rivals: Sequence[str], route: Route) -> str:
        ratios = [speed_over(rivals, workload, route) for workload in workloads]
        return f"{statistics.geometric_mean(filter(None, ratios)):.2f}x" if route.kind and all(ratios) else ""

    rows = [["Route", *(f"{name}, ms" for name in workloads), "Over the better eager", "Over Inductor"]]
    for route in routes:
        times = [f"{1e3 * seconds[name, route]:.2f}" if (name, route) in seconds else "" for name in workloads]
        rows.append([str(route), *times, mean_speed_over(RIVALS[:2], route), mean_speed_over(RIVALS[2:], route)])
    return rows


def race(context: Context, deadline: float) -> None:
    machine, batches = context.machine, context.batches
    routes = [Route(rival, machine.pytorch_device) for rival in context.rivals]
    routes += [route for gpu in machine.gpus if gpu == machine.first_of(gpu.kind) for route in gpu.routes()]
    jobs: dict[Entry, Job] = {}
    for workload, batch in batches.items():
        for route in routes:
            request = worker.Request(
                workload,
                route.contender,
                5,
                TIMED_SECONDS,
                batch=batch,
                device=route.device,
                warm_up_steps=_WARM_UP_STEPS,
            )
            jobs[workload, route] = context.build.job(f"{workload}, {route}", [*request.command()], **route.settings())
    context.report.table(*table_of(median_steps(context, jobs, deadline), list(batches), routes))
    sizes = ", ".join(map(str, batches.values()))
    context.report.say(
        f"Median steps in float32, at batches of {sizes}. The ratios are geometric means of Weft's speed."
    )
