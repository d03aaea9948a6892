"""A trace as one engine graph, for one choice of the symbols that are run-time lengths."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from .. import _native
from .._compat import is_profiling
from .._compile.importer import DTYPES
from .._compile.naming import profiler_event
from .._compile.program import allocate_output, is_cpu_engine, segment_place
from .._native import InputKind
from .devices import for_libraries, has_libraries
from .graph import Node, Uncapturable, in_order
from .lengths import Append, Number, Padding, Unpaddable
from .sizes import Polynomial, Size, compiled, evaluated, symbols_in

_LEAST_CACHE = 512


def cache_capacity(length: int) -> int:
    """Room that is not used is never touched."""
    return max(_LEAST_CACHE, 1 << (length - 1).bit_length())


def coarse_capacity(length: int) -> int:
    """For a length that products and attention stop at. Only the loops between them run on to the capacity."""
    step = max(8, 1 << (length - 1).bit_length() >> (2 if length > 256 else 0))
    return -(-length // step) * step


def fine_capacity(length: int) -> int:
    """At most an eighth more."""
    step = max(1, 1 << (length - 1).bit_length() >> 4)
    return -(-length // step) * step


@dataclasses.dataclass
class Computation:
    """The operands are the call's tensors, and then the weights."""

    roots: list[Node]
    # For the first roots, the order of their axes. The others are the new values of the `written` operands.
    orders: list[tuple[int, ...]]
    written: list[int]
    appends: dict[Node, Append]
    arguments: int
    weights: list[torch.Tensor]
    # The names of the frozen operands, by their numbers.
    frozen: dict[int, int]
    pointwise_ops: Collection[str]
    device: torch.device


class Variant:
    def __init__(self, computation: Computation, lengths: frozenset[int], values: list[int]) -> None:
        """Raises Unpaddable. `values` are the symbols', to try the graph with."""
        self._computation = computation
        padding = self._padding = Padding(lengths, len(values), computation.pointwise_ops)
        old_roots, count = computation.roots, len(computation.orders)
        appends = {node: at for node, at in computation.appends.items() if padding.is_length(node.sizes[at.axis])}
        roots = padding.padded(old_roots, appends) if lengths else old_roots
        if has_libraries(computation.device):
            roots = for_libraries(roots)
        if clashing := lengths & symbols_in(size for root in old_roots[count:] for size in root.sizes):
            raise Unpaddable(clashing)

        self._first_output = computation.arguments + len(computation.weights)
        self._first_size = self._first_output + len(roots)
        self._sizes: dict[Size, int] = {}
        self._grown = {append.operand: padding.capacity(node.sizes[append.axis]) for node, append in appends.items()}
        self._axes = dict(appends.values())
        self._padded_inputs: list[tuple[int, list[int]]] = []
        self._padded_outputs: list[tuple[int, list[int]]] = []
        self._build(roots, [appends.get(root) for root in old_roots], values)

    def run(
        self, tensors: list[torch.Tensor], values: list[int], constants: _native.FrozenConstants | None
    ) -> list[Any]:
        """Gives the results of the roots that have an order."""
        computation = self._computation
        slots: list[Any] = [*tensors, *computation.weights, *self._blanks, *self._size_values(self._extended(values))]
        for slot, sizes in self._padded_inputs:
            slots[slot] = _padded(slots[slot], [slots[size] for size in sizes])
        profiler = _native.Profiler(functools.partial(profiler_event, {})) if is_profiling() else None
        self._segment.run(slots, self._spent, 0, constants, profiler)
        for index, sizes in self._padded_outputs:
            slot = self._first_output + index
            slots[slot] = _live_part(slots[slot], [slots[size] for size in sizes], computation.orders[index])
        return slots[self._first_output : self._first_output + len(computation.orders)]

    def _extended(self, values: list[int]) -> list[int]:
        extended = [*values, *[0] * len(self._capacities)]
        for index, needed, rounded in self._capacities:
            extended[index] = rounded(needed(extended))
        return extended

    def _slot_of(self, size: Size) -> int:
        return self._first_size + self._sizes.setdefault(size, len(self._sizes))

    def _build(self, roots: Sequence[Node], appends: Sequence[Append | None], values: list[int]) -> None:
        computation, padding = self._computation, self._padding
        nodes = in_order(roots)
        graph, reads = _native.Graph(), list[int]()
        bindings: list[Any] = []
        refs: dict[Any, _native.NodeRef] = {}

        def add_input(kind: InputKind, slot: int, binding: Any, name: int | None = None) -> _native.NodeRef:
            reads.append(slot)
            bindings.append(binding)
            return graph.add_input(kind, name)

        def add_operand(number: int, meta: Any) -> _native.NodeRef:
            if number in self._grown:
                sizes = [self._grown[number] if d == self._axes[number] else size for d, size in enumerate(meta.sizes)]
            else:
                sizes = list(map(padding.capacity, meta.sizes))
                if any(map(padding.is_length, meta.sizes)):
                    self._padded_inputs.append((number, list(map(self._slot_of, sizes))))
            binding = (DTYPES[meta.dtype], sizes)
            name = computation.frozen.get(number)
            return add_input(InputKind.TENSOR if name is None else InputKind.FROZEN_TENSOR, number, binding, name)

        def converted(value: Any) -> Any:
            kind = type(value)
            if kind is Node:
                return refs[value]
            if kind is list:
                return list(map(converted, value))
            if kind is Polynomial and value not in refs:
                refs[value] = add_input(InputKind.SIZE, self._slot_of(value), value)
            elif kind is Number and value not in refs:
                refs[value] = add_input(InputKind.NUMBER, self._slot_of(value.size), (DTYPES[torch.int64], []))
            return refs[value] if kind in (Polynomial, Number) else DTYPES[value] if kind is torch.dtype else value

        for node in nodes:
            if node.op == "input":
                refs[node] = add_operand(node.arguments["number"], node.meta)
            else:
                refs[node] = graph.add_node(node.op, list(map(converted, node.arguments.values())))

        native_appends = []
        for index, (root, order, append) in enumerate(zip(roots, computation.orders, appends, strict=False)):
            if append is not None:
                graph.add_output(refs[root], overwrites_input=reads.index(append.operand), writes_directly=True)
                length, capacity = self._slot_of(root.sizes[append.axis]), self._slot_of(self._grown[append.operand])
                native_appends.append(_native.Append(index, append.axis, length, capacity))
                continue
            graph.add_output(refs[root], order, caller_allocates=True)
            if any(map(padding.is_length, root.sizes)):
                if not all(map(padding.is_plain, root.sizes)):
                    raise Unpaddable(symbols_in(root.sizes))
                self._padded_outputs.append((index, list(map(self._slot_of, root.sizes))))
        for number, root in zip(computation.written, roots[len(computation.orders) :], strict=True):
            if number not in reads:
                add_operand(number, root.meta)
            graph.add_output(refs[root], overwrites_input=reads.index(number), writes_directly=True)

        self._plan_capacities(len(values))
        self._probe(graph, bindings, self._extended(values))
        allocate = functools.partial(allocate_output, computation.device, {})
        writes = range(self._first_output, self._first_size)
        place = segment_place(computation.device)
        self._segment = _native.Segment(graph, reads, list(writes), allocate, *place, appends=native_appends)
        self._spent, self._blanks = _native.Slots([]), [None] * len(roots)
        self._size_values = compiled(repr(list(self._sizes)))
        self.grown = [index for index, append in enumerate(appends) if append is not None]

    def _plan_capacities(self, first: int) -> None:
        padding = self._padding
        self._capacities = []
        # A cache's room depends on the capacity of what is appended to it.
        for index, length in sorted(enumerate(padding.lengths), key=lambda each: each[1] in padding.rooms):
            needed = padding.rooms.get(length, length)
            if any(n >= first and padding.lengths[n - first] in padding.rooms for n in symbols_in([needed])):
                raise Unpaddable(symbols_in([length]))
            is_costly, is_cache = length in padding.costly, length in padding.rooms
            rounded = cache_capacity if is_cache else fine_capacity if is_costly else coarse_capacity
            self._capacities.append((first + index, compiled(f"max({needed!r}, 1)"), rounded))

    def _probe(self, graph: _native.Graph, bindings: list[Any], values: list[int]) -> None:
        value = functools.cache(lambda size: evaluated(size, values))
        failure = graph.probe(
            [(each[0], list(map(value, each[1]))) if type(each) is tuple else value(each) for each in bindings],
            is_cpu_engine(self._computation.device),
        )
        if failure is not None and self._padding.lengths:
            raise Unpaddable(symbols_in(self._padding.lengths))
        if failure is not None:
            raise Uncapturable(failure.message)


def _padded(tensor: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    if tensor.shape == tuple(sizes) and tensor.is_contiguous():
        return tensor
    padded = tensor.new_zeros(sizes)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def _live_part(padded: torch.Tensor, sizes: list[int], order: tuple[int, ...]) -> torch.Tensor:
    """Dense, as in eager PyTorch. That takes a copy unless only the outermost axis was padded."""
    part = padded[tuple(map(slice, sizes))].permute(order).contiguous()
    return part.permute(sorted(range(len(order)), key=order.__getitem__)).detach()
