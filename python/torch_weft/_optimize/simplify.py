"""Brings a traced graph into the forms that the rest looks for, once its symbols' equations are solved."""

import functools
from collections.abc import Sequence
from typing import Any

from .graph import Meta, Node, mapped, rewritten
from .sizes import Polynomial, Size, evaluated

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_KEEP_VALUES = ("alias", "detach", "clone", "lift_fresh", "lift_fresh_copy")
_KEEP_VALUES_IF_SIZES = ("slice.Tensor", "view", "_unsafe_view", "expand")


def simplified(roots: Sequence[Node], symbols: Sequence[Size]) -> list[Node]:
    @functools.cache
    def size(old: Size) -> Size:
        return evaluated(old, symbols)  # type: ignore[no-any-return]

    @functools.cache
    def meta(old: Meta | None) -> Meta | None:
        return old and Meta(old.dtype, tuple(map(size, old.sizes)))

    def solved(value: Any) -> Any:
        return size(value) if type(value) is Polynomial else value

    def rewrite(_: Node, node: Node) -> Node:
        node.meta = list(map(meta, node.meta)) if type(node.meta) is list else meta(node.meta)
        node.arguments = mapped(node.arguments, solved)
        return _simplest(node)

    return rewritten(roots, rewrite)


def _simplest(node: Node) -> Node:
    arguments = node.arguments
    if node.op in _KEEP_VALUES or (node.op in _KEEP_VALUES_IF_SIZES and arguments["self"].meta == node.meta):
        return arguments["self"]  # type: ignore[no-any-return]
    if node.op == "reshape":  # the engine's view is a logical one too
        return Node("view", {"self": arguments["self"], "size": arguments["shape"]}, node.meta)
    if node.op == "cat":
        parts = [part for part in arguments["tensors"] if 0 not in part.sizes or part.meta.dtype != node.meta.dtype]
        arguments["tensors"] = parts or arguments["tensors"]
        return parts[0] if [part.meta for part in parts] == [node.meta] else _as_swap(node) or node
    if node.op == "getitem" and arguments["self"].op == ATTENTION and arguments["index"] == 0:
        return Node("weft.attention", arguments["self"].arguments | {"queries": None, "keys": None}, node.meta)
    return node


def _as_swap(cat: Node) -> Node | None:
    """The halves of a tensor's last axis, swapped and perhaps negated, as in rotary embeddings.

    As a view and a sign it fuses into its reader, where a cat takes two steps and memory of its own.
    """
    parts, sizes = cat.arguments["tensors"], cat.sizes
    if len(parts) != 2 or cat.arguments["dim"] % len(sizes) != len(sizes) - 1 or type(sizes[-1]) is not int:
        return None
    half, dtype = sizes[-1] // 2, cat.meta.dtype
    late, early = (part.arguments["self"] if part.op == "neg" else part for part in parts)
    whole = early.arguments.get("self")
    if not dtype.is_floating_point or whole is None or whole.meta != cat.meta:
        return None
    for part, start in ((early, 0), (late, half)):
        given = part.arguments
        if part.op != "slice.Tensor" or given["self"] is not whole or part.sizes != (*sizes[:-1], half):
            return None
        if (given["start"] or 0, given["step"]) != (start, 1):
            return None
    halves = Meta(dtype, (*sizes[:-1], 2, half))
    swapped = Node(
        "flip", {"self": Node("view", {"self": whole, "size": list(halves.sizes)}, halves), "dims": [-2]}, halves
    )
    first, second = (-1 if part.op == "neg" else 1 for part in parts)
    signs = Node("linspace", {"start": first, "end": second, "steps": 2, "dtype": dtype}, Meta(dtype, (2,)))
    signs = Node("view", {"self": signs, "size": [2, 1]}, Meta(dtype, (2, 1)))
    return Node(
        "view", {"self": Node("mul.Tensor", {"self": swapped, "other": signs}, halves), "size": list(sizes)}, cat.meta
    )
