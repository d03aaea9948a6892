"""Records the steps that one call takes, and says what each was for."""

import contextlib
import dataclasses
import functools
import itertools
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from .. import _native
from .._compile.naming import Source, nodes_behind, op_name, source_in, source_of
from .._compile.program import EngineStep, Program, PythonStep
from .._compile.strides import Restride
from .._native import Cost, Trait
from .._nodes import devices_of, is_bookkeeping, is_cuda_attention, is_eager_by_design, is_view, tensors_in, value_of
from .._ops import cost_of, has_trait
from .trial import watched

LAYOUT_COPY = "layout copy"
FALLBACK = "fall-back"
# Those that are worth a remark come first.
KINDS = (FALLBACK, LAYOUT_COPY, "copy", "pack", "kernel", "loop")
_NARROW_KERNEL = re.compile(r"(?:panels of|in) (int[48]|bfloat16)( in float32)?")
WRITE_BACK = "an input or a buffer is updated in place, once nothing else reads its old value"


@dataclasses.dataclass(frozen=True)
class Step:
    """A kernel with the work fused into it, a fused loop, a copy, or an op that PyTorch ran."""

    kind: str
    ops: tuple[str, ...]
    sources: tuple[Source, ...]
    # The dtype, sizes and layout of each tensor that it writes.
    results: tuple[str, ...]
    # The engine's own words, with the kernel's algorithm.
    description: str
    device: torch.device
    # From the start of the call.
    start: float
    seconds: float
    # The steps of its graph whose results it reads.
    after: tuple[int, ...]
    # Why a copy or a fall-back was needed.
    reason: str = ""
    flops: float = 0
    bytes: float = 0
    # What the plan's temporaries and outputs hold while it runs.
    memory: int = 0
    # What a CPU's product multiplies: the weight's format, and the activations' if that is another.
    precision: str = ""


@dataclasses.dataclass(frozen=True)
class Graph:
    is_backward: bool
    steps: tuple[Step, ...]


@dataclasses.dataclass(frozen=True)
class GraphBreak:
    reason: str
    source: Source

    @classmethod
    def of(cls, ending: Any) -> "GraphBreak":
        """From Dynamo's record, whose reason is a title, an explanation and many hints."""
        title, *details = [line.strip() for line in ending.reason.splitlines()] or [""]
        title = "a branch depends on a tensor's value" if title.startswith("generic_jump Tensor") else title
        explanations = [line.removeprefix("Explanation:") for line in details if line.startswith("Explanation:")]
        frames = [(frame.filename, frame.lineno) for frame in ending.user_stack]
        return cls(":".join([title, *explanations[:1]]), source_in(frames))


@dataclasses.dataclass
class _Event:
    """One step of a program as it ran. It is put into words later, so that the call is held up little."""

    step: EngineStep | PythonStep
    start: float
    end: float
    counted: dict[str, int]
    profiler: _native.Profiler
    results: list[tuple[torch.dtype, Sequence[int], Sequence[int]]]


class Recording:
    def __init__(self) -> None:
        self.seconds = 0.0
        # How far each of stats() moved, in the graphs and outside them.
        self.counted: dict[str, int] = {}
        self._start = 0.0
        self._runs: list[tuple[Program, list[_Event]]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with watched(self._watch):
            before, self._start = _native.stats(), _now()
            yield
            self.seconds, self.counted = _now() - self._start, _counted_since(before)

    def graphs(self) -> list[Graph]:
        return [
            Graph(program.provenance.is_backward, tuple(self._steps(program, events))) for program, events in self._runs
        ]

    def graph_breaks(self) -> list[GraphBreak]:
        endings = [program.provenance.ending for program, _ in self._runs]
        return [GraphBreak.of(ending) for ending in endings if ending is not None and ending.graph_break]

    def profiles(self) -> list[_native.StepProfile]:
        """The engine's steps alone, as it timed them."""
        return [profile for _, events in self._runs for event in events for profile in event.profiler.steps]

    def seconds_between_steps(self) -> float:
        """In the engine but in none of its steps. In a first call that is mostly planning."""
        events = [event for _, events in self._runs for event in events if isinstance(event.step, EngineStep)]
        return sum(event.end - event.start - sum(step.seconds for step in event.profiler.steps) for event in events)

    def _watch(self, program: Program, slots: list[Any]) -> list[Any]:
        events: list[_Event] = []
        self._runs.append((program, events))
        _native.count_fallbacks(len(program.fallbacks))
        return program.run(slots, functools.partial(_run_step, events))

    def _steps(self, program: Program, events: list[_Event]) -> list[Step]:
        steps: list[Step] = []
        # By slot of the program, or by engine graph and buffer: the steps that have written there.
        writers: dict[Any, set[int]] = {}

        def writers_of(places: Any) -> tuple[int, ...]:
            return tuple(sorted({index for place in places for index in writers.get(place, ())}))

        for number, event in enumerate(events):
            step = event.step
            if isinstance(step, PythonStep):
                after = writers_of(step.reads)
                shown = _python_step(program, step, event, event.start - self._start, after)
                writers[step.result] = {len(steps)} if shown else set(after)
                steps += [shown] if shown else []
                continue
            profiles = event.profiler.steps
            if event.counted["layout_copies"] > sum(profile.layout_copies for profile in profiles):
                seconds = (profiles[0].start if profiles else event.end) - event.start
                reason = "a tangent was sparse, and the engine reads only strided memory"
                start = event.start - self._start
                steps.append(Step(LAYOUT_COPY, ("to_dense",), (), (), "", step.device, start, seconds, (), reason))
            for profile in profiles:
                after = writers_of(_place(step, number, buffer) for buffer in profile.reads)
                for buffer in profile.writes:
                    writers.setdefault(_place(step, number, buffer), set()).add(len(steps))
                steps.append(_engine_step(step, profile, profile.start - self._start, after))
        return steps


def best_of(recordings: Sequence[Recording]) -> tuple[tuple[Graph, ...], float]:
    """The last call's graphs and length, with the least time that each step, and each gap, took in any call like it."""
    calls = [(recording.graphs(), recording.seconds) for recording in recordings]
    graphs = calls[-1][0]
    lengths = []
    for others, seconds in calls:
        steps = [step for graph in others for step in graph.steps]
        if [step.description for step in steps] == [step.description for graph in graphs for step in graph.steps]:
            marks = [0, *(mark for step in steps for mark in (step.start, step.start + step.seconds)), seconds]
            lengths.append([end - start for start, end in itertools.pairwise(marks)])
    best = itertools.accumulate(map(min, zip(*lengths, strict=True)))

    def retimed(step: Step) -> Step:
        start, end = next(best), next(best)
        return dataclasses.replace(step, start=start, seconds=end - start)

    return tuple(Graph(graph.is_backward, tuple(map(retimed, graph.steps))) for graph in graphs), next(best)


def _now() -> float:
    """On the engine's clock, once the device has caught up."""
    if hasattr(torch, "weft"):
        torch.weft.synchronize()
    return time.monotonic()


def _counted_since(before: dict[str, int]) -> dict[str, int]:
    return {name: count - before[name] for name, count in _native.stats().items()}


def _run_step(events: list[_Event], step: EngineStep | PythonStep, slots: list[Any]) -> None:
    profiler, before, start = _native.Profiler(), _native.stats(), _now()
    step(slots, profiler) if isinstance(step, EngineStep) else step(slots)
    end = _now()
    tensors = tensors_in(slots[step.result]) if isinstance(step, PythonStep) else []
    strided = [tensor for tensor in tensors if tensor.layout == torch.strided and not tensor.is_nested]
    results = [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in strided]
    events.append(_Event(step, start, end, _counted_since(before), profiler, list(results)))


def _place(step: EngineStep, number: int, buffer: _native.BufferProfile) -> Any:
    if buffer.input >= 0:
        return step.reads[buffer.input]
    return step.writes[buffer.output] if buffer.output >= 0 else (number, buffer.id)


def describe_tensor(dtype: Any, sizes: Sequence[int]) -> str:
    return f"{str(dtype).rpartition('.')[2]}{list(sizes)}"


def _describe_layout(dtype: Any, sizes: Sequence[int], strides: Sequence[int]) -> str:
    def spanning(axes: Sequence[int]) -> list[int]:
        return [axis for axis in axes if sizes[axis] > 1]

    axes = range(len(sizes))
    order = sorted(spanning(axes), key=lambda axis: -strides[axis])
    if order == spanning(axes):
        layout = "contiguous"
    elif len(sizes) >= 4 and order == spanning([0, *axes[2:], 1]):
        layout = "channels_last"
    else:
        layout = "order " + ",".join(map(str, order))
    return f"{describe_tensor(dtype, sizes)} {layout}"


def _describe_buffer(buffer: _native.BufferProfile, nodes: list[Node]) -> str:
    sizes, strides = buffer.sizes, buffer.strides
    if not sizes and buffer.dtype == _native.DType.uint8 and buffer.bytes > 1:
        return "the kernel's own packing"
    # Convolutions and pools give every image three spatial axes.
    rank = max((tensor.dim() for node in nodes for tensor in tensors_in(value_of(node))), default=5)
    while len(sizes) > max(rank, 3) and sizes[2] == 1:
        del sizes[2], strides[2]
    return _describe_layout(buffer.dtype, sizes, strides)


def _classify(profile: _native.StepProfile, nodes: list[Node]) -> tuple[str, str]:
    word, stages = profile.description.partition(" ")[0], profile.description.partition("): ")[2]
    if profile.layout_copies:
        return LAYOUT_COPY, "a reshape cuts across the strides of its operand, so no strides can address the result"
    if word == "region" and all(step.startswith(("loop", "copy")) for step in stages.split("; ")):
        return "loop", ""
    if word != "copy":
        return word if word in ("pack", "loop") else "kernel", ""
    if any(buffer.input >= 0 for buffer in profile.writes):
        return word, WRITE_BACK
    if nodes and any(has_trait(nodes[-1].target, trait) for trait in (Trait.ASSEMBLES, Trait.WRITES_BY_INDEX)):
        return word, "its result is put together from its operands, part by part"
    if any(buffer.output >= 0 for buffer in profile.writes):
        return word, "a result needs memory of its own, in the layout that its reader expects"
    return word, "a kernel needs its operand in memory"


def _precision(profile: _native.StepProfile, nodes: list[Node]) -> str:
    found = {
        f"{weight} x float32" if is_widened else weight if weight == "bfloat16" else f"{weight} x int8"
        for weight, is_widened in _NARROW_KERNEL.findall(profile.description)
    }
    if found or not any(cost_of(node.target) == Cost.MULTIPLYING for node in nodes):
        return ", ".join(sorted(found))
    return "float64" if any(buffer.dtype == _native.DType.float64 for buffer in profile.reads) else "float32"


def _sources(nodes: list[Node]) -> tuple[Source, ...]:
    return tuple(source for source in dict.fromkeys(map(source_of, nodes)) if str(source))


def _engine_step(step: EngineStep, profile: _native.StepProfile, start: float, after: tuple[int, ...]) -> Step:
    nodes = nodes_behind(step.origins, profile.graph_nodes)
    kind, reason = _classify(profile, nodes)
    # The op that the step is for comes first.
    nodes.sort(
        key=lambda node: not (is_view(node) if kind == LAYOUT_COPY else cost_of(node.target) == Cost.MULTIPLYING)
    )
    return Step(
        kind,
        tuple(op_name(node.target) for node in nodes),
        _sources(nodes),
        tuple(_describe_buffer(buffer, nodes) for buffer in profile.writes),
        profile.description,
        step.device,
        start,
        profile.seconds,
        after,
        reason,
        profile.flops,
        profile.bytes,
        profile.live_bytes,
        _precision(profile, nodes) if step.device.type == "cpu" and kind == "kernel" else "",
    )


def _python_step(
    program: Program, step: PythonStep, event: _Event, start: float, after: tuple[int, ...]
) -> Step | None:
    """None for views and arithmetic on sizes, which move no data."""
    node = step.node
    obstacle = program.provenance.obstacles.get(node)
    device = next(iter(devices_of(node)), None)
    if isinstance(step.function, Restride):
        if not event.counted["layout_copies"]:
            return None
        kind, reason = LAYOUT_COPY, "an op that PyTorch runs, or the caller, needs the strides that eager PyTorch gives"
    elif obstacle is None or device is None or is_bookkeeping(node):
        return None
    elif event.counted["fallbacks"] or (str(node.target), obstacle) in program.fallbacks:
        kind, reason = FALLBACK, obstacle
    elif is_cuda_attention(node):
        kind, reason = "kernel", "PyTorch's own, since it does not suit Weft's use of cuDNN"
    elif is_eager_by_design(node):
        kind, reason = "loop", ""
    else:  # the device ran it by itself
        kind, reason = "kernel", ""
    results = tuple(_describe_layout(*result) for result in event.results)
    ops, seconds = (op_name(node.target),), event.end - event.start
    return Step(
        kind,
        ops,
        _sources([node]),
        results,
        str(node.target) if hasattr(node.target, "overloadpacket") else ops[0],
        device or torch.device("cpu"),
        start,
        seconds,
        after,
        reason,
    )
