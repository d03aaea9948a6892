"""The graph that the tracer makes: the engine's ops, without writes, over sizes that are polynomials."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .sizes import Size


class Uncapturable(BaseException):
    """Says why a call is left to Dynamo. A model's own `except Exception` must not catch it."""


class Meta(NamedTuple):
    dtype: torch.dtype
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...] = ()
    device: str = "cpu"


class Node:
    """`arguments` are by name, in the order of the op's schema. An op with several results has a list of metas."""

    __slots__ = ("arguments", "meta", "op")

    def __init__(self, op: str, arguments: dict[str, Any], meta: Any) -> None:
        self.op, self.arguments, self.meta = op, arguments, meta

    @property
    def sizes(self) -> tuple[Size, ...]:
        return self.meta.sizes  # type: ignore[no-any-return]

    def operands(self) -> Iterator["Node"]:
        for value in self.arguments.values():
            if type(value) is Node:
                yield value
            elif type(value) is list:
                yield from (item for item in value if type(item) is Node)


def mapped(arguments: dict[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
    return {
        name: list(map(function, value)) if type(value) is list else function(value)
        for name, value in arguments.items()
    }


def in_order(roots: Iterable[Node]) -> list[Node]:
    """All that the roots need, each after its operands."""
    done: dict[Node, None] = {}
    pending = [(root, root.operands()) for root in roots][::-1]
    while pending:
        for operand in pending[-1][1]:
            if operand not in done:
                pending.append((operand, operand.operands()))
                break
        else:
            done[pending.pop()[0]] = None
    return list(done)


def rewritten(roots: Sequence[Node], rewrite: Callable[[Node, Node], Node]) -> list[Node]:
    """`rewrite(old, copy)` gives what stands for a node. The copy reads what stands for its operands."""
    new: dict[Node, Node] = {}

    def renamed(value: Any) -> Any:
        return new[value] if type(value) is Node else value

    for node in in_order(roots):
        new[node] = rewrite(node, Node(node.op, mapped(node.arguments, renamed), node.meta))
    return [new[root] for root in roots]


@functools.lru_cache(4096)
def dense_meta(dtype: torch.dtype, sizes: tuple[Size, ...], order: tuple[int, ...], device: str = "cpu") -> Meta:
    strides: list[Size] = [0] * len(sizes)
    step: Size = 1
    for axis in reversed(order):
        strides[axis], step = step, step * (sizes[axis] or 1)
    return Meta(dtype, sizes, tuple(strides), device)


def order_of(sizes: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The axes from outermost to innermost. A contiguous tensor's are in order, whatever its axes of size 1 say."""
    moving = [stride for size, stride in zip(sizes, strides, strict=True) if size != 1 and stride != 0]
    if moving == sorted(moving, reverse=True):
        return tuple(range(len(sizes)))
    return tuple(sorted(range(len(sizes)), key=lambda axis: (-strides[axis], sizes[axis] <= 1)))
