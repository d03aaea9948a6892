"""Makes a write to a part of a large tensor cost what it writes.

Tracing turns `cache[i, :, j] = x` into ops that each give a whole new tensor, and for an input one copy at the end.
Here they become writes to views again, which run between engine graphs as they would in eager mode.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .._compat import without_dispatch_modes
from .._native import Trait
from .._nodes import (
    PARTIAL_WRITE,
    SYMBOLIC,
    arguments,
    aten,
    hint,
    hints,
    is_bookkeeping,
    is_getitem,
    is_mutation,
    is_view,
    source,
    updates_input,
    value_of,
)
from .._ops import has_trait, in_place_form, ops_with, views_by_scatter
from .importer import obstacle
from .strides import is_dense

# Copying a smaller input costs less than ending an engine graph does.
_SMALLEST_INPUT = 128 << 10
# The engine fuses a few writes to a tensor of its own with the work around them. A loop could copy it each time.
_SMALLEST_TEMPORARY = 1 << 20
_FEWEST_WRITES = 4
_VIEW_OF: dict[Any, Any] = views_by_scatter()
_IN_PLACE: dict[Any, Any] = {op: form for op in ops_with(Trait.WRITES_BY_INDEX) if (form := in_place_form(op))}


def has_partial_writes(graph: Graph, is_backward: bool) -> bool:
    return bool(_chains(graph, is_backward))


def write_in_place(graph: Graph, is_backward: bool, saved: Collection[Any]) -> None:
    """The outputs in `saved` are kept for the backward pass, so they must not see a later call's writes."""
    for start, last in _chains(graph, is_backward).items():
        writes = _Writes(start, last)
        if writes.keep_layouts() and writes.keep_old_values(saved if start.op == "placeholder" else ()):
            writes.rewrite()


def _chains(graph: Graph, is_backward: bool) -> dict[Node, Node]:
    """For each tensor that is worth writing in place: the copy over it if it is an input, or else its last write."""
    chains: dict[Node, Node] = {}
    seen: set[Node] = set()
    for node in reversed(graph.nodes):
        # The backward pass may read a saved tensor through a copy with the traced strides, which would miss a write.
        if updates_input(node) and not is_backward and value_of(node).layout == torch.strided:
            may_grow = any(isinstance(size, SYMBOLIC) for size in value_of(node).shape)
            if (may_grow or _bytes(node) >= _SMALLEST_INPUT) and _steps_from(source(node), node.args[1]):
                chains[source(node)] = node
        elif _is_write(node) and node not in seen:
            start, count = node, 0
            while _is_write(start) or _is_reversible(start):
                seen.add(start)
                start, count = source(start), count + _is_write(start)
            if count >= _FEWEST_WRITES and _is_private(start) and _bytes(start) >= _SMALLEST_TEMPORARY:
                chains.setdefault(start, node)
    return chains


def _bytes(node: Node) -> int:
    return math.prod(hints(value_of(node).shape)) * int(value_of(node).element_size())


def _is_private(node: Node) -> bool:
    """The engine makes it, in memory of its own."""
    is_fresh = node.op == "call_function" and not is_view(node) and not is_mutation(node)
    traced = value_of(node)
    return is_fresh and obstacle(node) is None and is_dense(traced) and str(traced.storage_offset()) == "0"


def _is_write(node: Node) -> bool:
    return node.target in _VIEW_OF or node.target in _IN_PLACE


def _plain(argument: Any) -> Any:
    value = value_of(argument) if isinstance(argument, Node) else argument
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return value.node.expr if isinstance(value, SYMBOLIC) else value


def _settings(node: Node) -> list[Any]:
    """What a view or a scatter takes beside its tensors."""
    if is_getitem(node):
        return [node.args[1]]
    return [_plain(value) for name, value in arguments(node).items() if name not in ("self", "src")]


def _is_same_view(a: Node, b: Node) -> bool:
    while a is not b:
        if a.target is not b.target or not is_view(a) or _settings(a) != _settings(b):
            return False
        a, b = source(a), source(b)
    return True


def _is_filled_by(scatter: Node, view: Node) -> bool:
    target, taken = view.target, view
    if not is_view(view):
        return False
    settings = _settings(view)
    if is_getitem(view):
        taken, (index,) = source(view), settings
        if taken.target is aten.unbind.int:
            target, settings = aten.select.int, [*_settings(taken), index]
        elif taken.target in (aten.split.Tensor, aten.split_with_sizes.default):
            axis = arguments(taken)["dim"] % value_of(view).dim()
            first = sum(_plain(part.shape[axis]) for part in value_of(taken)[:index])
            target, settings = aten.slice.Tensor, [axis, first, None, 1]
    if target is aten.slice.Tensor:  # its end follows from the length of what is scattered, however it is written
        settings[2:3] = _settings(scatter)[2:3]
    is_its_view = target is _VIEW_OF[scatter.target] and settings == _settings(scatter)  # type: ignore[index]
    return is_its_view and _is_same_view(source(taken), source(scatter))


def _steps_from(start: Node, end: Any) -> list[Node] | None:
    """The partial writes and reversible views that make `end` from `start`, or from the view that it fills."""
    steps: list[Node] = []
    while isinstance(end, Node):
        if _is_filled_by(start, end) if start.target in _VIEW_OF else end is start:
            return steps
        if not (_is_write(end) or _is_reversible(end)):
            break
        steps.append(end)
        end = source(end)
    return None


def _is_reversible(node: Node) -> bool:
    """A write through such a view is traced as the view, the write, and the opposite view."""
    return has_trait(node.target, Trait.REVERSIBLE_VIEW)


class _Writes:
    """The ops that lead to one tensor's new value."""

    def __init__(self, start: Node, last: Node) -> None:
        self._start = start
        self._copy = last if updates_input(last) else None
        self._writes: set[Node] = set()
        # Scatters that only put back a view which has been written to by then.
        self._put_back: set[Node] = set()
        pending = _steps_from(start, last.args[1] if self._copy else last) or []
        while pending:
            node = pending.pop()
            inner = _steps_from(node, node.args[1]) if node.target in _VIEW_OF else None
            if inner is not None:
                self._put_back.add(node)
                pending += inner
            elif not _is_reversible(node):
                self._writes.add(node)
        # All that will lie in its memory, with the number of writes that its value has seen.
        self._versions = {start: 0}
        self._done_before: dict[Node, int] = {}
        done = 0
        for node in start.graph.nodes:
            self._done_before[node] = done
            if node in self._writes:
                done += 1
                self._versions[node] = done
            elif node in self._put_back:
                self._versions[node] = self._versions[node.args[1]]
            elif is_view(node) and source(node) in self._versions:
                self._versions[node] = self._versions[source(node)]

    def keep_layouts(self) -> bool:
        """Whether each view can be taken of the tensor as it lies, and the opposite views lead back."""

        def layout(tensor: torch.Tensor) -> Any:
            steps = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size != 1]
            return tensor.shape, steps, tensor.storage_offset()

        def view(node: Node, target: Any, args: Any) -> Any:
            args, kwargs = map_arg((args, node.kwargs), lambda item: hint(value_of(item)))
            return target(places[source(node)], *args, **kwargs)

        given = self._start
        traced = value_of(given)
        if any(node.target is aten.as_strided.default for node in self._versions):
            return False
        with without_dispatch_modes():
            places = {given: torch.empty_strided(hints(traced.shape), hints(traced.stride()), device="meta")}
            try:
                for node in list(self._versions)[1:]:
                    places[node] = view(node, node.target, node.args[1:]) if is_view(node) else places[source(node)]
            except RuntimeError:
                return False
            pairs = [(view(node, _VIEW_OF[node.target], node.args[2:]), node.args[1]) for node in self._put_back]  # type: ignore[index]
        pairs += [(places[given], self._copy.args[1])] if self._copy else []
        return all(layout(place) == layout(places[end]) for place, end in pairs)  # type: ignore[index]

    def keep_old_values(self, saved: Collection[Node]) -> bool:
        """Whether nothing reads a value once it has been written over."""
        for node, version in self._versions.items():
            for user in node.users:
                if user is self._copy or user in self._put_back or is_view(user) or is_bookkeeping(user):
                    continue
                if self._done_before[user] != version:
                    return False
                if user in self._writes and (node is not source(user) or _reads_twice(user)):
                    return False
        return self._versions.keys().isdisjoint(saved)

    def rewrite(self) -> None:
        graph = self._start.graph
        for node in sorted(self._writes | self._put_back):
            if node in self._writes:
                with graph.inserting_before(node):
                    self._add_write(node)
            node.replace_all_uses_with(source(node))
            graph.erase_node(node)
        if self._copy:
            self._copy.replace_all_uses_with(self._start)
            graph.erase_node(self._copy)

    @staticmethod
    def _add_write(node: Node) -> None:
        graph = node.graph
        if node.target in _VIEW_OF:
            part = arguments(node)["src"]
            view = graph.call_function(_VIEW_OF[node.target], (source(node), *node.args[2:]), node.kwargs)  # type: ignore[index]
            view.meta = {**node.meta, "val": value_of(part)}
            write = graph.call_function(aten.copy_.default, (view, part))
        else:
            write = graph.call_function(_IN_PLACE[node.target], node.args, node.kwargs)
        write.meta = {**node.meta, "val": value_of(source(write)), PARTIAL_WRITE: True}


def _reads_twice(write: Node) -> bool:
    others: list[Node] = []
    map_arg((write.args[1:], write.kwargs), others.append)
    return source(write) in others
