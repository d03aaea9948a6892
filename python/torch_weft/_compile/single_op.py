"""Runs one of the engine's ops on tensors, outside any graph."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .. import _native
from .importer import DTYPES
from .program import allocate_output, readable, segment_place

Order = tuple[int, ...] | None
_NO_SLOTS = _native.Slots([])


def run_op(op: str, args: Sequence[Any], orders: Order | list[Order] = None) -> Any:
    """`orders` are the result's axes from outermost to innermost, or a list of those for an op with several results."""
    slots: list[Any] = []

    def pattern_of(argument: Any) -> Any:
        if isinstance(argument, (list, tuple)):
            return tuple(map(pattern_of, argument))
        if not isinstance(argument, (torch.Tensor, int, float)):
            return argument
        slots.append(readable(argument) if isinstance(argument, torch.Tensor) else argument)
        return _native.InputKind.TENSOR if isinstance(argument, torch.Tensor) else _native.InputKind.SIZE

    pattern, first = pattern_of(args), len(slots)
    device = next(each.device for each in slots if isinstance(each, torch.Tensor))
    is_several = isinstance(orders, list)
    wanted = tuple(orders) if isinstance(orders, list) else (orders,)
    slots += [None] * len(wanted)
    _segment(op, pattern, wanted, is_several, device).run(slots, _NO_SLOTS, 0, None)
    return tuple(slots[first:]) if is_several else slots[first]


@functools.lru_cache(256)
def _segment(
    op: str, pattern: tuple[Any, ...], orders: tuple[Order, ...], is_several: bool, device: torch.device
) -> _native.Segment:
    graph = _native.Graph()
    inputs: list[_native.NodeRef] = []

    def argument_for(item: Any) -> Any:
        if isinstance(item, _native.InputKind):
            inputs.append(graph.add_input(item))
            return inputs[-1]
        return list(map(argument_for, item)) if isinstance(item, tuple) else DTYPES.get(item, item)

    result = graph.add_node(op, argument_for(pattern))
    for index, order in enumerate(orders):
        graph.add_output(graph.add_node("getitem", [result, index]) if is_several else result, order, True)
    slots = list(range(len(inputs) + len(orders)))
    allocate = functools.partial(allocate_output, device, {})
    return _native.Segment(graph, slots[: len(inputs)], slots[len(inputs) :], allocate, *segment_place(device))
