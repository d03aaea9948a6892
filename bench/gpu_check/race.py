"""Times each route in a process of its own. Many compile at once, and then each is timed while the others wait."""

import statistics
import time
from collections.abc import Sequence

import worker

from .build import Build
from .jobs import Job, stopping, wait_until
from .machine import Machine, Route
from .report import Report

RIVALS = ("eager", "eager-channels-last", "inductor")
_TIMED_SECONDS = 1
# With the time that a process takes to end.
_TURN_SECONDS = 3
_PROCESSES_PER_CORE = 2

Entry = tuple[str, Route]


def time_in_turns(jobs: Sequence[Job], deadline: float) -> None:
    def is_busy(job: Job) -> bool:
        return job.is_running() and worker.IS_WARM not in job.output()

    def end_of_wait(turns_to_come: int) -> float:
        return max(deadline - _TURN_SECONDS * turns_to_come, (time.monotonic() + deadline) / 2)

    with stopping(jobs):
        for job in jobs:
            if time.monotonic() < deadline:
                job.start()
        wait_until(lambda: not any(map(is_busy, jobs)), end_of_wait(len(jobs)))
        for job in filter(is_busy, jobs):
            job.stop()
        for turn, job in enumerate(jobs, 1):
            job.send_line()
            wait_until(lambda job=job: not job.is_running(), end_of_wait(len(jobs) - turn))  # type: ignore[misc]
            job.stop()


def table_of(seconds: dict[Entry, float], workloads: Sequence[str], routes: Sequence[Route]) -> list[str]:
    def speed_over(rivals: Sequence[str], workload: str, route: Route) -> float | None:
        times = [seconds[name, other] for name, other in seconds if name == workload and other.contender in rivals]
        return min(times) / seconds[workload, route] if times and (workload, route) in seconds else None

    def mean_speed_over(rivals: Sequence[str], route: Route) -> str:
        ratios = [speed_over(rivals, workload, route) for workload in workloads]
        return f"{statistics.geometric_mean(filter(None, ratios)):.2f}x" if route.kind and all(ratios) else ""

    rows = [["Route", *(f"{name}, ms" for name in workloads), "Over the better eager", "Over Inductor"]]
    rows.append(["---"] * len(rows[0]))
    for route in routes:
        times = [f"{1e3 * seconds[name, route]:.2f}" if (name, route) in seconds else "" for name in workloads]
        rows.append([str(route), *times, mean_speed_over(RIVALS[:2], route), mean_speed_over(RIVALS[2:], route)])
    return [f"| {' | '.join(row)} |" for row in rows]


def race(
    build: Build,
    machine: Machine,
    batches: dict[str, int],
    rivals: Sequence[str],
    cores: int,
    deadline: float,
    report: Report,
) -> None:
    """On the first GPU of each kind."""
    routes = [Route(rival, machine.pytorch_device) for rival in rivals]
    routes += [route for gpu in machine.gpus if gpu.index == 0 for route in gpu.routes()]
    jobs: dict[Entry, Job] = {}
    for workload, batch in batches.items():
        for route in routes:
            request = worker.Request(workload, route.contender, 5, _TIMED_SECONDS, batch=batch, device=route.device)
            jobs[workload, route] = build.job(f"{workload}, {route}", [*request.command()], **route.settings())

    waiting, at_once = list(jobs.values()), _PROCESSES_PER_CORE * cores
    while waiting:
        wave, now = waiting[:at_once], time.monotonic()
        time_in_turns(wave, now + (deadline - now) * len(wave) / len(waiting))
        waiting = waiting[at_once:]

    seconds = {}
    for (workload, route), job in jobs.items():
        if job.state != "passed":
            report.outcome(job.name, [job])
            continue
        result = worker.Result.printed_in(job.output())
        if route.kind and result.counters["plans_built"] == 0:
            report.fail(f"{job.name}: Weft ran none of it")
        else:
            seconds[workload, route] = result.warm_seconds
    report.say("", *table_of(seconds, list(batches), routes), "")
    sizes = ", ".join(map(str, batches.values()))
    report.say(f"Median steps in float32, at batches of {sizes}. The ratios are geometric means of Weft's speed.")
