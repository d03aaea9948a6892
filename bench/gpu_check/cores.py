"""Times whole models on the CPU engine and under eager PyTorch, on more and more of the machine's cores."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

import worker

from .context import Context
from .turns import TIMED_SECONDS, median_steps

_COUNTS = (1, 2, 4, 8, 16)
_WEFT, _EAGER = "weft", "eager-channels-last"
_SETTINGS = {_WEFT: {"WEFT_DEVICES": "cpu"}, _EAGER: worker.KEEPS_MEMORY}

Entry = tuple[str, str, int]  # a workload, a contender and its threads


def table_of(seconds: dict[Entry, float], workloads: Sequence[str], counts: Sequence[int]) -> list[list[str]]:
    def milliseconds(entry: Entry) -> str:
        return f"{1e3 * seconds[entry]:.2f}" if entry in seconds else ""

    def speed(entry: Entry, over: Entry) -> str:
        return f"{seconds[over] / seconds[entry]:.2f}x" if entry in seconds and over in seconds else ""

    rows = [["Workload", "Threads", "Weft, ms", "Over one thread", "Eager, ms", "Over one thread", "Weft over eager"]]
    for workload in workloads:
        for count in counts:
            row = [workload, str(count)]
            for entry in ((workload, _WEFT, count), (workload, _EAGER, count)):
                row += [milliseconds(entry), speed(entry, (*entry[:2], 1))]
            rows.append([*row, speed((workload, _WEFT, count), (workload, _EAGER, count))])
    return rows


def _processor() -> str:
    """Two threads of one core share its vector units, so the table cannot be read without this."""
    names = re.findall(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M)
    siblings = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology/thread_siblings_list")
    cores = len({path.read_text() for path in siblings}) or "unknown"
    return f"{names[0] if names else 'The processor'} has {os.cpu_count()} threads on {cores} cores."


def time_cores(context: Context, deadline: float) -> None:
    counts = [count for count in _COUNTS if count <= context.cores]
    seconds: dict[Entry, float] = {}
    for count in counts:
        jobs = {}
        for workload, batch in context.batches.items():
            for contender, settings in _SETTINGS.items():
                request = worker.Request(workload, contender, 3, TIMED_SECONDS, batch=batch, threads=count)
                name = f"{workload}, {contender}, threads: {count}"
                jobs[workload, contender, count] = context.build.job(name, [*request.command()], **settings)
        # The fewest threads take longest, and one count that hangs must leave time for the rest.
        end = deadline if count == counts[-1] else (time.monotonic() + deadline) / 2
        seconds |= median_steps(context, jobs, end)
    context.report.table(*table_of(seconds, list(context.batches), counts))
    sizes = ", ".join(map(str, context.batches.values()))
    context.report.say(f"Median steps in float32, at batches of {sizes}. Eager has channels_last. {_processor()}")
