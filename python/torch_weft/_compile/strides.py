"""The strides that tensors were traced with, which are the ones eager PyTorch gives them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import _native
from .._nodes import hints


def axis_order(traced: torch.Tensor) -> list[int]:
    """The axes from outermost to innermost."""
    sizes, strides = hints(traced.shape), hints(traced.stride())
    if 0 in strides:
        return list(range(len(sizes)))
    # An axis of one element has the stride of the axis just outside it.
    return sorted(range(len(sizes)), key=lambda axis: (-strides[axis], sizes[axis] <= 1))


def dense_strides(sizes: Sequence[int], order: Sequence[int]) -> list[int]:
    strides, step = [0] * len(sizes), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(sizes[axis], 1)
    return strides


def _same_addresses(sizes: Sequence[int], strides: Sequence[int], others: Sequence[int]) -> bool:
    return 0 in sizes or all(size == 1 or a == b for size, a, b in zip(sizes, strides, others, strict=True))


def is_row_major(tensor: torch.Tensor) -> bool:
    """As is_contiguous() was when it was traced, with no guard."""
    sizes, strides = hints(tensor.shape), hints(tensor.stride())
    return all(size == 1 or strides[axis] == math.prod(sizes[axis + 1 :]) for axis, size in enumerate(sizes))


def is_dense(traced: torch.Tensor) -> bool:
    sizes = hints(traced.shape)
    return _same_addresses(sizes, hints(traced.stride()), dense_strides(sizes, axis_order(traced)))


def static_strides(traced: torch.Tensor) -> tuple[int, ...] | None:
    """None if a size or a stride can change between calls."""
    strides = traced.stride()
    return strides if all(isinstance(number, int) for number in (*traced.shape, *strides)) else None


class Restride:
    """Gives a tensor the strides of a traced one, by a counted copy if it has others.

    It is called with the tensor and the values of `symbols`. If the strides need a symbol that is not `known`, the
    result is dense, in the traced order.
    """

    def __init__(self, traced: torch.Tensor, known: Any) -> None:
        self._order = axis_order(traced)
        numbers = (*traced.stride(), traced.storage_offset())
        terms = [number.node.expr if isinstance(number, torch.SymInt) else number for number in numbers]
        symbols = {symbol for term in terms for symbol in getattr(term, "free_symbols", ())}
        is_simple = is_dense(traced) and hints(numbers)[-1] == 0
        self._terms = None if is_simple or not all(symbol in known for symbol in symbols) else terms
        self.symbols = sorted(symbols, key=str) if self._terms else []

    def __call__(self, tensor: torch.Tensor, *values: int) -> torch.Tensor:
        sizes = tensor.shape
        if self._terms is None:
            strides, offset = dense_strides(sizes, self._order), 0
        else:
            bound = dict(zip(self.symbols, values, strict=True))
            *strides, offset = [term if isinstance(term, int) else int(term.subs(bound)) for term in self._terms]
        if _same_addresses(sizes, tensor.stride(), strides) and tensor.storage_offset() == offset:
            return tensor
        if any(size > 1 and stride == 0 for size, stride in zip(sizes, strides, strict=True)):
            # Nothing says that this tensor repeats along the axes where the traced one did.
            if _same_addresses(sizes, tensor.stride(), strides):
                return tensor
            strides = dense_strides(sizes, self._order)
        _native.count_layout_copies(1)
        extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))
        return tensor.new_empty(offset + extent).as_strided(sizes, strides, offset).copy_(tensor).detach()
