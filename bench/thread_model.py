"""A model, not a measurement, of a compiled step on more threads than this machine has.

The step is planned for each count of threads, and its parts run one after another on one core. The critical path is
all that is not split, plus for each split piece of work one barrier and the time of its busiest thread, with parts
claimed as the runtime claims them. Efficiency is the time on one thread, over the threads times that path. It is given
for Weft's plans, and for the whole step, which adds PyTorch's own guards, wrappers, loss and autograd.

It leaves out what only real cores show: shared memory bandwidth, cache lines that move between cores, and clock speeds.
A training step is the forward pass, the loss and the backward pass, without PyTorch's optimizer.
"""

import argparse
import bisect
import collections
import dataclasses
import heapq
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import timing
import workloads
from torch_weft import _native
from torch_weft._compile.program import Program
from torch_weft._inspection.recording import Recording
from torch_weft._inspection.trial import watched

CASES = ("resnet50/train:64", "minilm/infer:32")
BARRIER_MICROSECONDS = 5


@dataclasses.dataclass
class Run:
    outside: float  # the seconds in PyTorch
    serial: float  # those in the plans that are not split
    pieces: list[list[float]]  # the seconds of each part of each split piece of work


def busiest_thread(parts: Sequence[float], threads: int) -> float:
    """Each thread starts on its own run of the parts, and then steals from its next eight neighbours."""
    size = min(threads, len(parts))
    each, extra = divmod(len(parts), size)
    edges = [each * i + min(i, extra) for i in range(size + 1)]
    queues = [collections.deque(parts[edges[i] : edges[i + 1]]) for i in range(size)]
    free_at, end = [(0.0, i) for i in range(size)], 0.0
    while free_at:
        now, thread = heapq.heappop(free_at)
        end = max(end, now)
        queue = next(filter(None, (queues[(thread + i) % size] for i in range(min(size, 9)))), None)
        if queue:
            heapq.heappush(free_at, (now + queue.popleft(), thread))
    return end


def run_once(step: Callable[[], object], threads: int) -> Run:
    in_plans: list[float] = []

    def timed(program: Program, slots: list[Any]) -> list[Any]:
        start = time.perf_counter()
        outputs = program.run(slots)
        in_plans.append(time.perf_counter() - start)
        return outputs

    record = _native.record_parts(threads)
    with watched(timed):
        seconds = timing.seconds_for(step)
    pieces = [parts for _, parts in record.steps()]
    return Run(seconds - sum(in_plans), sum(in_plans) - sum(map(sum, pieces)), pieces)


def best_of(runs: Sequence[Run]) -> Run:
    """Each part's quickest time, or the busiest of many threads would be the one that met the most noise."""
    pieces = [list(map(min, zip(*same, strict=True))) for same in zip(*(run.pieces for run in runs), strict=True)]
    return Run(min(run.outside for run in runs), min(run.serial for run in runs), pieces)


def on_one_thread(step: Callable[[], object]) -> Run:
    """Each of the engine's steps stands for a part, so that the base too is the best of each."""
    recording = Recording()
    with recording.watching():
        seconds = timing.seconds_for(step)
    steps = [profile.seconds for profile in recording.profiles()]
    return Run(seconds - sum(steps), 0, [steps])


def show_losses(step: Callable[[], object], threads: int, best: Run, barrier: float, count: int) -> None:
    """The engine's steps whose threads are idle for longest."""
    record, recording = _native.record_parts(threads), Recording()
    with recording.watching():
        step()
    profiles = recording.profiles()
    starts = [profile.start for profile in profiles]
    work, path = [0.0] * len(profiles), [profile.seconds for profile in profiles]
    for (start, measured), parts in zip(record.steps(), best.pieces, strict=True):
        index = bisect.bisect(starts, start) - 1
        work[index] += sum(parts) / threads
        path[index] += busiest_thread(parts, threads) + barrier - sum(measured)
    rows: dict[str, list[float]] = collections.defaultdict(lambda: [0, 0])
    for profile, its_work, its_path in zip(profiles, work, path, strict=True):
        rows[profile.description][0] += its_path - its_work
        rows[profile.description][1] += its_path
    print(f"  {'idle, ms':>9} {'path, ms':>9}")
    for description, (idle, whole) in sorted(rows.items(), key=lambda row: -row[1][0])[:count]:
        print(f"  {1e3 * idle:9.3f} {1e3 * whole:9.3f}  {description[:150]}")


def model(name: str, batch: int, counts: list[int], arguments: argparse.Namespace) -> None:
    step = workloads.make_step(workloads.load(name, batch), "weft", updates=False)
    turns: dict[int, Callable[[], Run]] = {threads: lambda n=threads: run_once(step, n) for threads in counts}  # type: ignore[misc]
    turns[1] = lambda: on_one_thread(step)
    # The first round plans, so the best of each part comes from the others.
    runs = {threads: best_of(all[1:]) for threads, all in timing.take_turns(turns, 1 + arguments.rounds).items()}
    base, barrier = sum(runs[1].pieces[0]), 1e-6 * arguments.barrier
    print(f"\n{name} at batch {batch}: {1e3 * base:.1f} ms on one thread")
    print("threads  path, ms  not split, ms  barriers  all work  efficiency  PyTorch, ms  of the whole step")
    for threads in counts:
        run = runs[threads]
        path = run.serial + sum(busiest_thread(parts, threads) + barrier for parts in run.pieces)
        work = (run.serial + sum(map(sum, run.pieces))) / base
        whole = (base + runs[1].outside) / threads / (path + run.outside)
        print(
            f"{threads:7} {1e3 * path:9.2f} {1e3 * run.serial:14.2f} {len(run.pieces):9} {work:8.2f}x"
            f" {base / threads / path:11.1%} {1e3 * run.outside:12.2f} {whole:18.1%}",
            flush=True,
        )
        if arguments.top:
            show_losses(step, threads, run, barrier, arguments.top)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"each WORKLOAD:BATCH, such as {CASES[0]}")
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--barrier", type=float, default=BARRIER_MICROSECONDS, help="its cost, in microseconds")
    parser.add_argument("--rounds", type=int, default=4, help="each part's best time of this many counts")
    parser.add_argument("--top", type=int, default=0, help="list this many of the steps that lose the most")
    arguments = parser.parse_args()
    if min(arguments.threads) < 2 or arguments.rounds < 1:
        parser.error("expected at least 2 threads and 1 round")
    os.environ["WEFT_FALLBACK"] = "error"
    torch.set_num_threads(1)
    print(f"A model: parts run one after another, and a barrier is taken to cost {arguments.barrier:g} us.")
    for case in arguments.cases:
        name, _, batch = case.partition(":")
        if not batch.isdigit():
            parser.error(f"got {case!r}, expected WORKLOAD:BATCH, such as {CASES[0]}")
        model(name, int(batch), arguments.threads, arguments)


if __name__ == "__main__":
    main()
