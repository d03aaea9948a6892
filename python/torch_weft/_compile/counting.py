"""Ops whose results' sizes depend on their operands' values. Each counts first, and then is an op of known sizes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from .._compat import OpOverload
from .._nodes import arguments, is_tensor, value_of
from .._ops import name_of, sized_by_data

_INDEXED = ("index.Tensor", "_unsafe_index.Tensor", "index_put", "_unsafe_index_put")


def mask_ranks(node: Node) -> dict[int, int]:
    """For each of an op's indices that is a mask, by its place among them."""
    if not isinstance(node.target, OpOverload) or name_of(node.target) not in _INDEXED:
        return {}
    indices = enumerate(arguments(node)["indices"])
    given = {place: value_of(index) for place, index in indices if isinstance(index, Node) and is_tensor(index)}
    return {place: index.dim() for place, index in given.items() if index.dtype in (torch.bool, torch.uint8)}


def may_count(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and bool(sized_by_data(name_of(node.target)) or mask_ranks(node))


def counted(
    op: str,
    args: Sequence[Any],
    masks: dict[int, int],
    emit: Callable[[str, list[Any]], Any],
    item: Callable[[Any], Any],
) -> tuple[str, list[Any]]:
    """The op and the arguments that are left. `emit` runs an op or adds it to a graph, and `item` reads a count."""
    definition = sized_by_data(op)
    if definition is None:
        indices = []
        for place, index in enumerate(args[1]):
            if place not in masks:
                indices.append(index)
                continue
            positions = emit("nonzero_static", [index, item(emit("count_nonzero", [index]))])
            indices += [emit("select.int", [positions, 1, axis]) for axis in range(masks[place])]
        return op, [args[0], indices, *args[2:]]

    named = dict(zip(definition.arguments, args, strict=False))

    def call_of(role: str) -> tuple[str, list[Any]]:
        part = definition.related(role)
        assert part is not None
        return part.name, [named.get(name, definition.has_attribute(name) or None) for name in part.arguments]

    if named.get("size") is None:
        named["size"] = item(emit(*call_of("count")))
    return call_of("fill")
