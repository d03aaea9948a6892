"""Shows where the time of one warm step goes: in each of the engine's steps, in each kind of step, and outside."""

import argparse
import collections
import dataclasses
import re
from collections.abc import Callable, Iterable

import torch

import timing
import torch_weft
import workloads
from torch_weft._inspection import peak
from torch_weft._inspection.recording import Recording, best_of


@dataclasses.dataclass
class Row:
    name: str
    seconds: float = 0
    flops: float = 0
    bytes: float = 0
    count: int = 1


def measure(step: Callable[[], object], repeats: int) -> tuple[list[list[Row]], float, float]:
    """The steps of each graph, the engine's time between them, and the time outside it: the best of each."""
    recordings = [Recording() for _ in range(repeats)]
    for recording in recordings:
        with recording.watching():
            step()
    best, seconds = best_of(recordings)
    graphs = [[Row(s.description, s.seconds, s.flops, s.bytes) for s in graph.steps] for graph in best]
    between = min(recording.seconds_between_steps() for recording in recordings)
    return graphs, between, seconds - between - sum(row.seconds for graph in graphs for row in graph)


def grouped(rows: Iterable[Row], key: Callable[[str], str]) -> list[Row]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[key(row.name)].append(row)
    sums = [
        Row(name, sum(r.seconds for r in same), sum(r.flops for r in same), sum(r.bytes for r in same), len(same))
        for name, same in groups.items()
    ]
    return sorted(sums, key=lambda row: -row.seconds)


def kind(description: str) -> str:
    """Its words up to the first size."""
    return re.split(r"\s*[\[(:]|\s+(?:b?float\d|u?int\d|bool|\d)", description)[0]


def show(title: str, rows: list[Row], total: float, width: int, machine: peak.Peak | None) -> None:
    print(f"\n{title}\n{'ms':>9} {'share':>6} {'count':>5} {'GFLOP/s':>8} {'GB/s':>7}{' of peak' if machine else ''}")
    for row in rows:
        billions = max(row.seconds, 1e-9) * 1e9
        rates = f"{row.flops / billions:8.1f} {row.bytes / billions:7.1f}"
        if machine:
            rates += f" {machine.share(row.seconds / row.count, row.flops / row.count, row.bytes / row.count)[0]:7.0%}"
        print(f"{1e3 * row.seconds:9.3f} {row.seconds / total:6.1%} {row.count:5} {rates}  {row.name[:width]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"such as {', '.join(workloads.WORKLOADS)}")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=5, help="each step's best time of this many counts")
    parser.add_argument("--top", type=int, help="only this many of the slowest steps, with equal ones summed")
    parser.add_argument("--width", type=int, default=160, help="of a step's description")
    parser.add_argument("--peak", action="store_true", help="measure the engine's peak, and give each share of it")
    arguments = parser.parse_args()

    torch.set_num_threads(arguments.threads)
    step = workloads.make_step(workloads.load(arguments.model, arguments.batch), "weft")
    first = timing.seconds_for(step)
    step()
    torch_weft.reset_stats()
    step()
    counters = torch_weft.stats()
    graphs, between, outside = measure(step, arguments.repeats)
    # Not sooner: new threads may share a core until the scheduler parts them.
    machine = peak.measure(torch.device("cpu")) if arguments.peak else None

    rows = [row for graph in graphs for row in graph]
    inside = sum(row.seconds for row in rows)
    total = inside + between + outside
    if arguments.top is None:
        for index, graph in enumerate(graphs):
            show(f"Graph {index}", graph, total, arguments.width, machine)
    else:
        show("Slowest steps", grouped(rows, str)[: arguments.top], total, arguments.width, machine)
    show("By kind", grouped(rows, kind), total, arguments.width, machine)
    print(
        f"\n{1e3 * total:.2f} ms: {1e3 * inside:.2f} in {len(rows)} steps, {1e3 * between:.2f} between them, ", end=""
    )
    print(f"{1e3 * outside:.2f} outside the engine (PyTorch's wrappers, the loss, the optimizer)")
    print(f"first step {first:.1f} s, peak memory {workloads.peak_megabytes()} MB, counters of one step {counters}")


if __name__ == "__main__":
    main()
