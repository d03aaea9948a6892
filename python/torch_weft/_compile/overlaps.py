"""Writes to memory that has several names, which tracing takes to have one.

AOTAutograd settles how the inputs overlap from the first call alone, and it undoes `expand` and `unfold` by summing,
which is right for a gradient but not for a write.
"""

import inspect
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from .. import _native
from .._compat import (
    OpOverload,
    OpOverloadPacket,
    formal_arguments,
    input_origin,
    memory_of,
    view_base,
    written_afterwards,
)
from .._nodes import by_name, hint, hints, placeholders, source, tensors_in, updates_input
from .._ops import changes_only_metadata
from .calls import called_name, example_of, graphs_in, is_plain

_ASSIGNMENTS = "setitem iadd iand ifloordiv ilshift imod imul ior ipow irshift isub itruediv ixor"
_OPERATORS = {name: getattr(operator, name) for name in _ASSIGNMENTS.split()}


def _repeats_elements(tensor: torch.Tensor) -> bool:
    sizes, reach = hints(tensor.shape), 1
    for stride, size in sorted(zip(hints(tensor.stride()), sizes, strict=True)):
        if size > 1 and stride < reach:
            return 0 not in sizes
        reach += stride * (size - 1)
    return False


def _written_by(node: Node) -> list[Any]:
    """The arguments that one of Dynamo's nodes writes to."""
    target, name = node.target, called_name(node)
    if isinstance(target, OpOverloadPacket) and target.overloads() == ["default"]:
        target = target.default
    if isinstance(target, OpOverload) and not changes_only_metadata(name):
        named = by_name(target, node.args, node.kwargs)
        return [named[x.name] for x in formal_arguments(target) if x.alias_info is not None and x.alias_info.is_write]
    is_in_place = name.strip("_") in _OPERATORS or (name.endswith("_") and not name.endswith("__"))
    if inspect.isfunction(target) and "inplace" in inspect.signature(target).parameters:
        is_in_place = inspect.signature(target).bind(*node.args, **node.kwargs).arguments.get("inplace", False)
    if is_in_place and not changes_only_metadata(name) and name not in ("and_", "or_", "not_", "is_"):
        return [*node.args, *node.kwargs.values()][:1]
    return [node.kwargs.get("out")]


def untraceable_write(module: GraphModule) -> tuple[str, str] | None:
    """The first op of Dynamo's graph that writes through `unfold` or a view that repeats elements, and the reason."""
    for part in graphs_in(module):
        # For each such view, and each view of one, the memory that it looks at.
        irregular: dict[Node, set[int]] = {}
        for node in part.graph.nodes:
            operands = [operand for operand in node.all_input_nodes if operand in irregular]
            if operands and node.op.startswith("call_"):
                written: list[Node] = []
                map_arg(_written_by(node), written.append)
                if not irregular.keys().isdisjoint(written):
                    return called_name(node), "it writes through a view whose elements overlap in memory or leave gaps"
            inherited = set().union(*map(irregular.__getitem__, operands))
            tensors = filter(is_plain, tensors_in(example_of(node)))
            if memories := {
                memory_of(tensor)
                for tensor in tensors
                if memory_of(tensor) in inherited or called_name(node) == "unfold" or _repeats_elements(tensor)
            }:
                irregular[node] = memories
    return None


def written_inputs(graph: Graph) -> dict[int, bool]:
    """From AOTAutograd's graph: the inputs of Dynamo's that it writes, and whether it takes each through its base."""
    origins = [source(node).meta.get("desc") for node in graph.nodes if updates_input(node)]
    origins += written_afterwards(graph)
    found = [origin for origin in map(input_origin, origins) if not origin.is_part]
    return {origin.index: origin.is_base for origin in found if origin.index is not None}


def _arrangement(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """Where tensors lie in their memory, and in their bases."""

    def place(tensor: torch.Tensor) -> Any:
        return hints(tensor.shape), hints(tensor.stride()), hint(tensor.storage_offset())

    memories = list(map(memory_of, tensors))
    return [
        (memories.index(memory), place(tensor), None if (base := view_base(tensor)) is None else place(base))
        for memory, tensor in zip(memories, tensors, strict=True)
    ]


class InputOverlaps:
    """Tells whether the inputs that a graph writes overlap the others as they did when it was traced."""

    def __init__(self, module: GraphModule, given: Sequence[Any], written: dict[int, bool]) -> None:
        examples = enumerate(map(example_of, placeholders(module.graph)))
        memories = {index: memory_of(example) for index, example in examples if is_plain(example)}
        # AOTAutograd passes the base of inputs that overlapped, and takes each from it where it lay then.
        merged = {memories[index] for index, is_merged in written.items() if is_merged and index in memories}
        self._merged = [index for index, memory in memories.items() if memory in merged]
        self._traced = _arrangement([given[index] for index in self._merged])
        self._inputs = _native.Slots(list(memories))
        self._written = _native.Slots([index for index in memories if index in written or index in self._merged])

    def are_as_traced(self, args: tuple[Any, ...]) -> bool:
        pairs = _native.overlapping_pairs(args, self._inputs, self._written)
        if not self._merged:
            return not pairs
        is_as_traced = all(index in self._merged for pair in pairs for index in pair)
        return is_as_traced and _arrangement([args[index] for index in self._merged]) == self._traced
