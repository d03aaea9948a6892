"""What runs on each call: a few steps that read and write numbered slots of AOTAutograd's argument list."""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from .. import _native
from .._compat import boxed, has_storage, is_profiling
from .frozen import FrozenWeights
from .importer import is_lazy
from .naming import profiler_event

_TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in _native.DType}


@dataclasses.dataclass(frozen=True)
class Slot:
    index: int


class Step(Protocol):
    reads: list[int]

    def release(self, spent: list[int]) -> None:
        """Names the slots that nothing reads after this step."""

    def __call__(self, slots: list[Any]) -> None: ...


class PythonStep:
    """Calls a function. Each Slot in its arguments stands for the value there."""

    def __init__(self, node: Node, function: Callable[..., Any], args: Any, kwargs: Any, result: Slot) -> None:
        self.node = node
        self.function = function
        self._arguments = (args, kwargs)
        self.result = result.index
        self._spent: list[int] = []
        self.reads: list[int] = []
        map_aggregate(self._arguments, lambda item: self.reads.append(item.index) if type(item) is Slot else None)

    def release(self, spent: list[int]) -> None:
        self._spent = spent

    def __call__(self, slots: list[Any]) -> None:
        args, kwargs = map_aggregate(self._arguments, lambda item: slots[item.index] if type(item) is Slot else item)
        slots[self.result] = self.function(*args, **kwargs)
        for slot in self._spent:
            slots[slot] = None


def allocate_output(
    device: torch.device,
    traced_strides: dict[int, tuple[int, ...]],
    output: int,
    dtype: _native.DType,
    sizes: list[int],
    strides: list[int],
) -> torch.Tensor:
    # The traced strides differ from the engine's only on axes of one element.
    return torch.empty_strided(sizes, traced_strides.get(output, strides), dtype=_TORCH_DTYPES[dtype], device=device)


def segment_place(device: torch.device) -> tuple[int | None, int | None]:
    """A Segment's weft_index and cuda_index."""
    return device.index if device.type == "weft" else None, device.index if device.type == "cuda" else None


@functools.cache
def is_cpu_engine(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "weft" and _native.offered_devices()[device.index][0] == "cpu")


def readable(tangent: torch.Tensor) -> torch.Tensor:
    """The same values, in memory that strides alone describe."""
    if tangent.layout != torch.strided:
        _native.count_layout_copies(1)
        return tangent.to_dense()
    if not has_storage(tangent):
        raise NotImplementedError(
            "Weft's backward pass got a tangent that has no memory of its own, expected a plain or a batched tensor"
        )
    return tangent.resolve_neg().resolve_conj() if is_lazy(tangent) else tangent


@dataclasses.dataclass
class EngineStep:
    """Runs one graph in the engine."""

    graph: dataclasses.InitVar[_native.Graph]
    device: torch.device
    reads: list[int]
    writes: list[int]
    frozen: list[int]
    # Tangents, which no guard has checked, and lazy conjugates and negations.
    unguarded: list[int]
    traced_strides: dict[int, tuple[int, ...]]
    # Where each of the engine's nodes came from.
    origins: Mapping[int, Node]

    def __post_init__(self, graph: _native.Graph) -> None:
        allocate = functools.partial(allocate_output, self.device, self.traced_strides)
        self._segment = _native.Segment(graph, self.reads, self.writes, allocate, *segment_place(self.device))
        self._weights = FrozenWeights(self._segment, self.frozen) if self.frozen else None
        self._spent = _native.Slots([])

    def release(self, spent: list[int]) -> None:
        self._spent = _native.Slots(spent)

    def __call__(self, slots: list[Any], profiler: _native.Profiler | None = None) -> None:
        if profiler is None and is_profiling():
            profiler = _native.Profiler(functools.partial(profiler_event, self.origins))
        # Python may still take a view of a lazy one.
        lazy = {slot: slots[slot] for slot in self.unguarded if is_lazy(slots[slot])}
        for slot in self.unguarded:
            slots[slot] = readable(slots[slot])
        self._segment.run(slots, self._spent, 0, self._weights.constants(slots) if self._weights else None, profiler)
        for slot, tensor in lazy.items():
            if slots[slot] is not None:
                slots[slot] = tensor


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What a program was made from, for explain and check."""

    module: GraphModule
    wants: Sequence[Any]
    frozen: Collection[Node]
    is_backward: bool
    obstacles: Mapping[Node, str]
    # Dynamo's record of why the graph ends where it does.
    ending: Any


def announce(fallbacks: list[tuple[str, str]]) -> None:
    """Counts each op and warns of it once, or raises if fall-backs are errors."""
    for warning in _native.announce_fallbacks(fallbacks):
        warnings.warn(warning, stacklevel=1)


# By thread: what is called in place of each program, with the program and its arguments.
watchers: dict[int, Callable[["Program", list[Any]], list[Any]]] = {}


@boxed
class Program:
    """A compiled graph. It empties the list that it is called with, so that spent tensors are freed as it runs."""

    def __init__(
        self,
        initial: list[Any],
        steps: Sequence[Step],
        outputs: list[int],
        fallbacks: list[tuple[str, str]],
        provenance: Provenance,
    ) -> None:
        """`initial` fills the slots that follow the arguments: constants, and None for what the steps compute."""
        self.provenance = provenance
        self._initial = initial
        self._steps = steps
        self._outputs = outputs
        self.fallbacks = fallbacks
        read_later = set(outputs)
        for step in reversed(steps):
            step.release(sorted(set(step.reads) - read_later))
            read_later.update(step.reads)

    def __call__(self, slots: list[Any]) -> list[Any]:
        if watchers and (watcher := watchers.get(threading.get_ident())):
            return watcher(self, slots)
        if self.fallbacks:
            announce(self.fallbacks)
        return self.run(slots)

    def run(self, slots: list[Any], through: Callable[[Any, list[Any]], None] | None = None) -> list[Any]:
        """With `through`, that is given each step to call."""
        slots += self._initial
        try:
            for step in self._steps:
                step(slots) if through is None else through(step, slots)
            return [slots[slot] for slot in self._outputs]
        finally:
            slots.clear()
