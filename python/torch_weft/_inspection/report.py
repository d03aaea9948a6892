"""What `explain` found, and its wording, which the table and the page share."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable
from pathlib import Path

import torch

from .._compile.naming import Source
from .peak import Peak
from .recording import FALLBACK, KINDS, LAYOUT_COPY, WRITE_BACK, Graph, GraphBreak, Step

_WIDEST_WORK = 56
_WIDEST_SOURCE = 48
# What ATen's names say of its own implementations.
_CLUTTER = re.compile(r"^_?(native_|scaled_dot_product_(flash|fused)_)?|_legit\w*|_for_cpu|_overrideable|_with_indices")


@dataclasses.dataclass(frozen=True)
class Remark:
    """Steps of one kind that have the same reason and line of source, or a graph break."""

    kind: str
    what: str
    reason: str
    source: Source
    # Each as its graph's index and its own.
    steps: tuple[tuple[int, int], ...] = ()


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    name: str
    graphs: tuple[Graph, ...]
    graph_breaks: tuple[GraphBreak, ...]
    seconds: float
    path: Path
    peaks: dict[torch.device, Peak]
    counters: dict[str, int]

    @property
    def steps(self) -> list[Step]:
        return [step for graph in self.graphs for step in graph.steps]

    def __repr__(self) -> str:
        return f"<Explanation of {printable(self.name)}: {counted(len(self.steps), 'step')}, {self.path}>"

    def __str__(self) -> str:
        lines = [f"{self.name}: {', '.join(f'{value} {label}' for value, label in headline(self))}"]
        for number in range(len(self.graphs)):
            lines += ["", title(self, number), *_table(self, number)]
        for heading, group in itertools.groupby(remarks(self), lambda remark: remark.kind):
            lines += ["", plural(heading).capitalize()]
            for remark in group:
                steps = ", ".join(f"{graph + 1}.{index + 1}" for graph, index in remark.steps[:4])
                steps += f" and {len(remark.steps) - 4} more" if len(remark.steps) > 4 else ""
                lines.append(f"  {remark.what}{f' (step {steps})' if steps else ''}: {remark.reason}")
                if str(remark.source):
                    lines.append(f"      {remark.source.with_code()}")
        return "\n".join(map(printable, [*lines, "", *footnotes(self), f"Page: {self.path}"]))


def printable(text: str) -> str:
    """With control characters spelt out, so that a name cannot steer a terminal or reorder a line."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def plural(noun: str) -> str:
    return noun[:-1] + "ies" if noun.endswith("y") else noun + "s"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun if count == 1 else plural(noun)}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "us")
    return f"{scale * seconds:.3g} {unit}" if seconds < 999 else f"{seconds:.0f} s"


def size(count: float) -> str:
    for unit in ("B", "KB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} GB"


def work(step: Step) -> str:
    """Its ops, with those that repeat counted."""
    names = collections.Counter(_CLUTTER.sub("", op) for op in step.ops)
    ops = " + ".join(op if count == 1 else f"{count} {op}" for op, count in names.items())
    if step.kind in ("kernel", "loop"):
        return ops or step.description
    return f"{step.kind}: {ops}" if ops else step.kind


def first_of(items: Iterable[object]) -> str:
    first, *rest = [*items] or [""]
    return f"{first} +{len(rest)}" if rest else str(first)


def of_peak(explanation: Explanation, step: Step) -> tuple[str, str]:
    """Its share of the peak, and which peak that is. Empty for what the engine did not run."""
    if not step.bytes:
        return "", ""
    share, limit = explanation.peaks[step.device].share(step.seconds, step.flops, step.bytes)
    return f"{share:.0%}", limit


def title(explanation: Explanation, number: int) -> str:
    graph = explanation.graphs[number]
    seconds = sum(step.seconds for step in graph.steps)
    direction = "backward" if graph.is_backward else "forward"
    return f"Graph {number + 1}, {direction}: {counted(len(graph.steps), 'step')}, {duration(seconds)}"


def headline(explanation: Explanation) -> list[tuple[str, str]]:
    steps = explanation.steps
    counts = [
        (len(steps), "step"),
        (explanation.counters["layout_copies"], LAYOUT_COPY),
        (explanation.counters["fallbacks"], FALLBACK),
        (len(explanation.graph_breaks), "graph break"),
    ]
    return [
        (duration(explanation.seconds), "a call"),
        (size(max((step.memory for step in steps), default=0)), "of memory at most"),
        *((str(count), noun if count == 1 else plural(noun)) for count, noun in counts),
    ]


def remarks(explanation: Explanation) -> list[Remark]:
    groups: dict[tuple[str, str, str, Source], list[tuple[int, int]]] = collections.defaultdict(list)
    for number, graph in enumerate(explanation.graphs):
        for index, step in enumerate(graph.steps):
            if step.reason == WRITE_BACK:  # each batch norm has three, so their lines are left to the table
                groups[step.kind, "copy_", step.reason, Source()].append((number, index))
            elif step.reason:
                source = step.sources[0] if step.sources else Source()
                line = dataclasses.replace(source, module="") if source.file else source
                key = (step.ops[0] if step.ops else "copy", step.reason, line)
                groups[(step.kind, *key)].append((number, index))
    found = [Remark(*key, steps=tuple(steps)) for key, steps in groups.items()]
    for kind, counter, reason in (
        (FALLBACK, "fallbacks", "the weft device handed them to the CPU; WEFT_FALLBACK=error names them"),
        (
            LAYOUT_COPY,
            "layout_copies",
            "they were made for the device's eager ops, or for compiled autograd's tangents",
        ),
    ):
        if (others := explanation.counters[counter] - sum(step.kind == kind for step in explanation.steps)) > 0:
            found.append(Remark(kind, f"{others} outside the graphs", reason, Source()))
    breaks = [Remark("graph break", "Dynamo", item.reason, item.source) for item in explanation.graph_breaks]
    return breaks + sorted(found, key=lambda remark: KINDS.index(remark.kind))


def footnotes(explanation: Explanation) -> list[str]:
    if not explanation.graphs:
        return ["Weft ran no graph: Dynamo found no op to compile, or the model was compiled for another back end."]
    outside = explanation.seconds - sum(step.seconds for step in explanation.steps)
    notes = [f"{duration(outside)} went outside these steps, to Python, eager PyTorch and this measurement."]
    return notes + [f"On {device}, the engine's {peak}." for device, peak in explanation.peaks.items()]


def _shortened(text: str, width: int) -> str:
    text = printable(text)
    return text if len(text) <= width else text[: width - 3] + "..."


def _table(explanation: Explanation, number: int) -> list[str]:
    rows = [("step", "time", "share", "of peak", "memory", "fused ops", "precision", "result", "source")]
    for index, step in enumerate(explanation.graphs[number].steps):
        rows.append(
            (
                f"{number + 1}.{index + 1}",
                duration(step.seconds),
                f"{step.seconds / explanation.seconds:.1%}",
                of_peak(explanation, step)[0],
                size(step.memory) if step.bytes else "",
                _shortened(work(step), _WIDEST_WORK),
                step.precision,
                first_of(step.results),
                first_of(_shortened(str(source), _WIDEST_SOURCE) for source in step.sources),
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    numbers = 5
    return [
        "  ".join(
            cell.rjust(widths[i]) if i < numbers else cell.ljust(widths[i]) for i, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]
