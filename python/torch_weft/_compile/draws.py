"""Hands a graph's random ops to eager kernels, so that they draw what the uncompiled program draws.

Most draws need only the layout of their operand. They get a blank tensor in its place, and so can run ahead of the
engine graph that reads them, which stays whole. Of dropout only the mask is drawn.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .._compat import OpOverload, without_dispatch_modes
from .._native import Trait
from .._nodes import DRAW, SYMBOLIC, arguments, aten, is_getitem, is_random, size_inputs, source, value_of
from .._ops import has_trait, in_place_form
from .masks import bernoulli_

_KEPT_ANSWERS = 64


def is_dropout_or_draw(node: Node) -> bool:
    return is_random(node) or node.target is aten.native_dropout_backward.default


def separate_draws(graph: Graph) -> None:
    sizes = size_inputs(graph)
    for node in list(graph.nodes):
        if is_random(node):
            with graph.inserting_before(node):
                _Draw(node, sizes).separate()
        elif node.target is aten.native_dropout_backward.default and (scale := arguments(node)["scale"]):
            node.update_arg(2, _eager_scale(node, 1 / scale))


def _is_called_as(node: Node, name: str) -> bool:
    """Whether the program called this function itself, and not one that tracing turns into it."""
    calls = node.meta.get("source_fn_stack") or node.meta.get("fwd_source_fn_stack") or [("", "")]
    called = calls[-1][1]
    return str(getattr(called, "__name__", called)).partition(".")[0] == name


def _eager_scale(node: Node, share_kept: float) -> float:
    """The CPU's dropout divides in its input's dtype."""
    traced = value_of(source(node))
    if traced.device.type != "cpu" or _is_called_as(node, "native_dropout"):
        return 1 / share_kept
    with without_dispatch_modes():
        return float(torch.ones(2, dtype=traced.dtype, device="cpu").div_(share_kept)[0])


def _formula(terms: list[Any], symbols: list[Any]) -> Callable[..., list[Any]]:
    """Works out traced numbers from the values of their symbols."""

    @functools.lru_cache(_KEPT_ANSWERS)
    def numbers(*values: int) -> list[Any]:
        bound = dict(zip(symbols, values, strict=True))
        return [term if kind is None else kind(term.subs(bound)) for kind, term in terms]

    return numbers


def _blank_like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride(), dtype=dtype)


def _filling(op: OpOverload) -> Callable[..., torch.Tensor]:
    """No longer an op that writes, as far as the schedule goes: nothing else sees the blank."""

    def fill(*args: Any, **kwargs: Any) -> torch.Tensor:
        return op(*args, **kwargs)  # type: ignore[no-any-return]

    fill.__name__ = op.overloadpacket.__name__
    return fill


def dropout_mask(blank: torch.Tensor, p: float) -> torch.Tensor:
    if blank.numel() == 0:  # which draws nothing
        return torch.empty_like(blank, dtype=torch.bool)
    if blank.device.type == "cpu":
        return bernoulli_(torch.empty_like(blank), 1 - p)
    if blank.device.type == "weft":
        # The device's dropout keeps the elements whose draw is not below p.
        return torch.empty_like(blank).bernoulli_(p).logical_not_()
    return torch.native_dropout(blank, p, True)[1]


class _Draw:
    def __init__(self, node: Node, sizes: Mapping[Any, Node]) -> None:
        self._node = node
        self._sizes = sizes

    def separate(self) -> None:
        node = self._node
        op: Any = node.target
        if op is aten.native_dropout.default and self._is_plain_dropout():
            return self._separate_mask()
        node.args, node.kwargs = map_arg((node.args, node.kwargs), self._without_engine)
        if has_trait(op, Trait.READS_ONLY_TYPE):
            node.update_arg(0, self._blank(source(node), value_of(source(node)).dtype))
            # Tracing made it from its in-place form, whose numbers may depend on the strides that it fills.
            if (fill := in_place_form(op)) and not _is_called_as(node, "bernoulli"):
                node.target = bernoulli_ if fill is aten.bernoulli_.float else _filling(fill)
        node.meta[DRAW] = True
        return None

    def _add(self, function: Any, value: Any, *args: Any, is_draw: bool = True, **kwargs: Any) -> Node:
        added = self._node.graph.call_function(function, args, kwargs)
        added.meta = {**self._node.meta, "val": value, DRAW: is_draw}
        return added

    def _numbers(self, traced: list[Any], is_single: bool = False) -> Any:
        """What stands for these numbers in a draw's arguments, or None if the graph's inputs do not tell them."""
        terms = [(x.node.pytype, x.node.expr) if isinstance(x, SYMBOLIC) else (None, x) for x in traced]
        symbols = sorted({symbol for kind, term in terms if kind for symbol in term.free_symbols}, key=str)
        if not all(symbol in self._sizes for symbol in symbols):
            return None
        numbers = _formula(terms, symbols)
        if not symbols:
            return numbers()[0] if is_single else numbers()

        def number(*values: int) -> Any:
            return numbers(*values)[0]

        return self._add(number if is_single else numbers, None, *map(self._sizes.__getitem__, symbols))

    def _without_engine(self, operand: Node) -> Any:
        """The engine would do arithmetic on sizes, and the draw would have to wait for it."""
        is_computed = operand.op == "call_function" and isinstance(value_of(operand), SYMBOLIC)
        number = self._numbers([value_of(operand)], is_single=True) if is_computed else None
        return operand if number is None else number

    def _blank(self, operand: Node, dtype: torch.dtype) -> Node:
        traced = value_of(operand)
        if traced.layout != torch.strided or traced.is_nested:
            return self._add(aten.clone.default, traced, operand)
        layout = [self._numbers(list(numbers)) for numbers in (traced.shape, traced.stride())]
        if None in layout:
            return self._add(_blank_like, None, operand, dtype)
        return self._add(aten.empty_strided.default, None, *layout, dtype=dtype, device=traced.device)

    def _is_plain_dropout(self) -> bool:
        traced = value_of(source(self._node))
        is_plain = traced.is_floating_point() and traced.layout == torch.strided and not traced.is_nested
        is_taken_apart = all(map(is_getitem, self._node.users))
        return is_plain and is_taken_apart and not _is_called_as(self._node, "native_dropout")

    def _separate_mask(self) -> None:
        node = self._node
        x, p = source(node), arguments(node)["p"]
        traced, (output, kept) = value_of(x), value_of(node)
        if not 0 <= p <= 1:
            raise ValueError(f"dropout: got the probability {p}, expected 0 to 1")
        if p == 1:  # which draws nothing
            mask = self._add(aten.zeros_like.default, kept, x, dtype=torch.bool, is_draw=False)
        else:
            # The numbers of a GPU's fused kernel depend on the dtype.
            dtype = torch.bool if traced.device.type in ("cpu", "weft") else traced.dtype
            mask = self._add(dropout_mask, kept, self._blank(x, dtype), p)
        scale = 0.0 if p == 1 else _eager_scale(node, 1 - p)
        results = self._add(aten.native_dropout_backward.default, output, x, mask, scale, is_draw=False), mask
        for part in list(node.users):
            part.replace_all_uses_with(results[part.args[1]])  # type: ignore[index]
            node.graph.erase_node(part)
        node.graph.erase_node(node)
