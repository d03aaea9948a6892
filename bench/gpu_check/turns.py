"""Times workers, each in a process of its own. Many compile at once, and then each is timed while the others wait."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import TypeVar

import worker

from .context import Context
from .jobs import Job, stopping, wait_until

Name = TypeVar("Name")

TIMED_SECONDS = 1
# With the time that a process takes to end.
_TURN_SECONDS = 3
_PROCESSES_PER_CORE = 2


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


def median_steps(context: Context, jobs: Mapping[Name, Job], deadline: float) -> dict[Name, float]:
    """In seconds. The workers that have none are reported as failures."""
    waiting, at_once = list(jobs.values()), _PROCESSES_PER_CORE * context.cores
    while waiting:
        wave, now = waiting[:at_once], time.monotonic()
        time_in_turns(wave, now + (deadline - now) * len(wave) / len(waiting))
        waiting = waiting[at_once:]

    seconds = {}
    for name, job in jobs.items():
        if job.state != "passed":
            context.report.outcome(job.name, [job])
            continue
        result = worker.Result.printed_in(job.output())
        # Only Weft's workers have counters.
        if result.counters.get("plans_built") == 0:
            context.report.fail(f"{job.name}: Weft ran none of it")
        elif not all(map(math.isfinite, result.losses)):
            context.report.fail(f"{job.name}: a loss is not finite")
        else:
            seconds[name] = result.warm_seconds
    return seconds
