"""Makes some of a graph's symbols run-time arguments, so that one plan serves many lengths.

An axis whose size has such a symbol is padded to a capacity, and only the capacities are in a plan's key. Its live
elements come first, and the dead ones may hold anything. Most ops never mix the two. Those that do get a mask, a count
or a run-time index here, and an op that is not known to be safe keeps its symbols out.
"""

import collections
import math
from collections.abc import Collection, Container, Sequence
from typing import Any, NamedTuple

import torch

from .graph import Node, in_order, rewritten
from .sizes import Polynomial, Size, applied, quotient, symbol, symbols_in

_SAME_PLACE = "_to_copy copy masked_fill.Scalar masked_fill.Tensor tril triu zeros_like ones_like full_like empty_like "
_SAME_PLACE += "fill.Scalar fill.Tensor zero gelu silu hardswish hardsigmoid leaky_relu softplus log_sigmoid_forward"
_REORDERING = "permute transpose.int t unsqueeze squeeze squeeze.dim squeeze.dims stack getitem repeat constant_pad_nd "
_REORDERING += "native_layer_norm _fused_rms_norm cumsum"
_SIZED = "view _unsafe_view expand zeros ones full empty.memory_format new_zeros new_ones new_full new_empty"
_ALONG_DIM = (
    "split.Tensor split_with_sizes unbind.int max.dim min.dim argmax argmin var.correction var_mean.correction "
)
_ALONG_DIM += "std.correction linalg_vector_norm topk sort sort.stable glu slice_scatter select_scatter logsumexp flip"
_IDENTITIES: dict[str, Any] = dict.fromkeys(["sum", "sum.dim_IntList", "any", "any.dim", "any.dims"], 0)
_IDENTITIES |= dict.fromkeys(["all", "all.dim", "all.dims"], 1) | {"amin": math.inf}
_IDENTITIES |= dict.fromkeys(["amax", "_softmax", "_log_softmax", "_safe_softmax"], -math.inf)
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod", "pow")
_NUMBERS = ("other", "fill_value", "s")


class Number(NamedTuple):
    """A size that is read as the plan runs."""

    size: Size


class Append(NamedTuple):
    """A result that is an input with more joined to its end, and is written into that input's room."""

    operand: int
    axis: int


class Unpaddable(Exception):
    """Holds the symbols that have to stay in the plan's key."""


def appends_in(roots: Sequence[Node], candidates: Container[int]) -> dict[Node, Append]:
    """Among the first roots' results, for the operands with these numbers."""
    readers = collections.Counter(operand for node in in_order(roots) for operand in node.operands())
    found = {}
    for node in roots:
        if node.op != "cat" or len(node.arguments["tensors"]) != 2 or 0 in node.sizes:
            continue
        old, new = node.arguments["tensors"]
        is_alone = old.op == "input" and old.arguments["number"] in candidates and readers[old] == 1
        if is_alone and old.meta.dtype == new.meta.dtype and old not in roots:
            found[node] = Append(old.arguments["number"], node.arguments["dim"] % len(node.sizes))
    return found


class Padding:
    """Capacity i is symbol `first + i`, in the order of `lengths`."""

    def __init__(self, symbols: frozenset[int], first: int, pointwise: Collection[str]) -> None:
        self._symbols, self._first = symbols, first
        self._unmixed = {*pointwise, "mul.Tensor", "floor_divide", *_SAME_PLACE.split()}
        # For each axis that is not static: the lengths and static sizes that it is made of, outermost first.
        self._factors: dict[Size, tuple[Size, ...]] = {}
        self.lengths: list[Size] = []
        # What the capacity of a cache has to hold: its old length, and the capacity of what is appended.
        self.rooms: dict[Size, Size] = {}
        # The lengths whose dead elements cost products as much as the live ones.
        self.costly: set[Size] = set()
        self._appends: dict[Node, Append] = {}
        self._grown: set[int] = set()
        self._rules: dict[str, Any] = {
            **dict.fromkeys(_REORDERING.split(), self._reordering),
            **dict.fromkeys(_SIZED.split(), self._sized),
            **dict.fromkeys(_ALONG_DIM.split(), self._along_dim),
            **dict.fromkeys(_IDENTITIES, self._reduction),
            **dict.fromkeys(["mean", "mean.dim"], self._mean),
            **dict.fromkeys(["arange", "arange.start", "arange.start_step"], self._arange),
            **dict.fromkeys(["mm", "addmm", "weft.quantized_linear"], self._linear),
            **dict.fromkeys(["embedding", "index_select", "gather"], self._lookup),
            "input": self._input,
            "scalar_tensor": self._pointwise,
            "bmm": self._batched_product,
            "slice.Tensor": self._slice,
            "select.int": self._select,
            "cat": self._cat,
            "index.Tensor": self._index,
            "weft.attention": self._attention,
        }

    def padded(self, roots: Sequence[Node], appends: dict[Node, Append]) -> list[Node]:
        self._appends = appends
        self._grown = {append.operand for append in appends.values()}
        return rewritten(roots, self._rewrite)

    def is_length(self, size: Any) -> bool:
        return type(size) is Polynomial and not self._symbols.isdisjoint(size.symbols)

    def capacity(self, size: Size) -> Size:
        if not self.is_length(size):
            return size
        factors = self._factors.setdefault(size, (size,))
        if len(factors) > 1:
            return math.prod(map(self.capacity, factors))  # type: ignore[arg-type]
        if size not in self.lengths:
            self.lengths.append(size)
        return symbol(self._first + self.lengths.index(size))

    def is_plain(self, size: Size) -> bool:
        """Its live elements are its first."""
        return len(self._factors.get(size, ())) <= 1

    def _lengths_of(self, node: Node) -> set[Size]:
        metas = node.meta if type(node.meta) is list else [node.meta]
        return {size for meta in metas if meta for size in meta.sizes if self.is_length(size)}

    def _refuse(self, node: Node) -> Unpaddable:
        sizes = [item for value in node.arguments.values() for item in (value if type(value) is list else [value])]
        sizes += [size for each in (node, *node.operands()) for size in self._lengths_of(each)]
        return Unpaddable(symbols_in(sizes) & self._symbols)

    def _has_length_argument(self, node: Node) -> bool:
        values = node.arguments.values()
        return any(self.is_length(item) for value in values for item in (value if type(value) is list else [value]))

    def _rewrite(self, old: Node, node: Node) -> Node:
        """The nodes keep their live sizes as metas."""
        if not (
            self._lengths_of(node) or any(map(self._lengths_of, node.operands())) or self._has_length_argument(node)
        ):
            return node
        if old in self._appends:
            return self._append(node, self._appends[old].axis)
        rule = self._pointwise if node.op in self._unmixed else self._rules.get(node.op)
        new: Node | None = rule(node) if rule else None
        if new is None or self._has_length_argument(new):
            raise self._refuse(old)
        return new

    # What the rules build with

    @staticmethod
    def _op(op: str, *arguments: Any, like: Node | None = None) -> Node:
        return Node(op, dict(enumerate(arguments)), like and like.meta)  # type: ignore[arg-type]

    def _count(self, size: Size) -> Number | None:
        return Number(size) if self.is_length(size) else None

    def _positions(self, size: Size, start: Size = 0) -> Node:
        positions = self._op("arange", self.capacity(size), torch.int64)
        return self._op("add.Tensor", positions, self._count(start) or start, 1)

    def _along(self, vector: Node, axis: int, rank: int) -> Node:
        return self._op("view", vector, [-1] + [1] * (rank - 1 - axis))

    def _masked(self, node: Node, axes: Sequence[int], fill: Any) -> Node:
        """With `fill` in the dead places of these axes."""
        fill = self._op("scalar_tensor", fill, node.meta.dtype)
        for axis in axes:
            size = node.sizes[axis]
            if not self.is_plain(size):
                raise Unpaddable(symbols_in([size]) & self._symbols)
            if self.is_length(size):
                live = self._along(self._op("lt.Scalar", self._positions(size), Number(size)), axis, len(node.sizes))
                node = self._op("where.self", live, node, fill, like=node)
        return node

    def _harmless(self, indices: Node) -> Node:
        return self._masked(indices, range(len(indices.sizes)), 0)

    def _taken(self, node: Node, axis: int, start: Size, size: Size) -> Node:
        """`size` elements from `start` on. Those that do not exist are any others."""
        last = self.capacity(node.sizes[axis]) - 1
        return self._op("index_select", node, axis, self._op("clamp", self._positions(size, start), 0, last))

    def _keeps_lengths(self, node: Node, lost: Collection[Size] = ()) -> Node | None:
        own = self._lengths_of(node)
        theirs = set().union(*map(self._lengths_of, node.operands()))
        return node if own <= theirs and theirs <= own.union(lost) else None

    def _axes(self, node: Node) -> list[int]:
        rank, dim = len(node.arguments["self"].sizes), node.arguments.get("dim", node.arguments.get("dims"))
        return (
            list(range(rank)) if dim in (None, []) else [axis % rank for axis in (dim if type(dim) is list else [dim])]
        )

    # The rules. Each gives None if it cannot serve.

    def _input(self, node: Node) -> Node | None:
        if node.arguments["number"] not in self._grown:
            for size in node.sizes:
                self.capacity(size)
        return node if all(map(self.is_plain, node.sizes)) else None

    def _pointwise(self, node: Node) -> Node | None:
        divisors = list(node.operands())[1:] if node.op.startswith(_DIVISIONS) else []
        if not node.meta.dtype.is_floating_point and any(map(self._lengths_of, divisors)):
            return None  # a dead zero would raise
        for name in _NUMBERS:
            if self.is_length(node.arguments.get(name)):
                node.arguments[name] = Number(node.arguments[name])
        return self._keeps_lengths(node)

    def _reordering(self, node: Node) -> Node | None:
        arguments = node.arguments
        if node.op == "getitem":
            return node
        if node.op == "cumsum" and not self.is_plain(node.sizes[arguments["dim"]]):
            return None
        if node.op in ("repeat", "constant_pad_nd"):
            pairs = zip(reversed(arguments["self"].sizes), reversed(node.sizes), strict=False)
            touched = node.sizes[len(node.sizes) - len(arguments.get("pad", ())) // 2 :]
            if any(map(self.is_length, touched)) or any(self.is_length(a) and a is not b for a, b in pairs):
                return None
        return self._keeps_lengths(node)

    def _sized(self, node: Node) -> Node | None:
        if node.op.endswith("view") and not self._regroup(node.arguments["self"].sizes, node.sizes):
            return None
        if node.op == "expand" and not self._lengths_of(node.arguments["self"]) <= self._lengths_of(node):
            return None
        node.arguments["size"] = list(map(self.capacity, node.sizes))
        if self.is_length(node.arguments.get("fill_value")):
            node.arguments["fill_value"] = Number(node.arguments["fill_value"])
        return node

    def _regroup(self, before: Sequence[Size], after: Sequence[Size]) -> bool:
        """Whether a reshape keeps each length whole. Static sizes may be merged and split at will."""
        pending: list[Any] = [1]
        for factor in (factor for size in before for factor in self._factors.get(size, (size,))):
            pending[-1:] = [pending[-1], factor, 1] if self.is_length(factor) else [pending[-1] * factor]
        for size in after:
            factors: list[Size] = []
            rest: Any = size
            while self.is_length(rest):
                if len(pending) < 3 or (rest := quotient(rest, pending[0] * pending[1])) is None:
                    return False
                factors += pending[:2]
                del pending[:2]
            if (left := quotient(pending[0], rest)) is None:
                return False
            pending[0], made = left, tuple(factor for factor in (*factors, rest) if factor != 1)
            if factors and self._factors.setdefault(size, made) != made:
                return False
        return pending == [1]

    def _along_dim(self, node: Node) -> Node | None:
        sizes = node.arguments["self"].sizes
        return None if any(self.is_length(sizes[axis]) for axis in self._axes(node)) else self._keeps_lengths(node)

    def _reduction(self, node: Node) -> Node | None:
        operand, identity = node.arguments["self"], _IDENTITIES[node.op]
        if math.isinf(identity) and not operand.meta.dtype.is_floating_point:
            return self._along_dim(node)
        node.arguments["self"] = self._masked(operand, self._axes(node), identity)
        return node

    def _mean(self, node: Node) -> Node | None:
        operand, axes, dtype = node.arguments["self"], self._axes(node), node.meta.dtype
        count: Any = math.prod(operand.sizes[axis] for axis in axes)
        if not self.is_length(count):
            return node
        keeps_axes = node.arguments.get("keepdim", False)
        total = self._op(
            "sum.dim_IntList",
            self._masked(operand, axes, 0),
            axes,
            keeps_axes,
            torch.promote_types(dtype, torch.float32),
        )
        return self._op("_to_copy", self._op("div.Tensor", total, Number(count)), dtype, like=node)

    def _arange(self, node: Node) -> Node | None:
        start = node.arguments.get("start", 0)
        if node.arguments.get("step", 1) != 1 or type(start) is float or not self.is_plain(node.sizes[0]):
            return None
        return self._op("_to_copy", self._positions(node.sizes[0], start), node.meta.dtype, like=node)

    def _linear(self, node: Node) -> Node | None:
        arguments = node.arguments
        left = arguments["mat1" if node.op == "addmm" else "self"]
        rows, depth = left.sizes
        if self.is_length(depth):
            return self._batched_product(node) if node.op == "mm" else None
        is_plain_sum = arguments.get("beta", 1) == arguments.get("alpha", 1) == 1 and node.meta.dtype.is_floating_point
        if not (self.is_length(rows) and self.is_plain(rows) and is_plain_sum):
            self.costly.update(self._factors.get(rows, ()))
        elif node.op == "weft.quantized_linear":
            arguments["rows"] = Number(rows)
        else:
            bias = arguments["self"] if node.op == "addmm" else None
            return self._op("weft.mm", left, arguments["mat2"], bias, Number(rows), like=node)
        return node

    def _batched_product(self, node: Node) -> Node | None:
        left, right = node.arguments["self"], node.arguments["mat2"]
        rank = len(node.sizes)
        if left.sizes[-1] != right.sizes[-2] or left.sizes[:-2] != right.sizes[:-2]:
            return None
        self.costly.update(factor for size in (*node.sizes, left.sizes[-1]) for factor in self._factors.get(size, ()))
        node.arguments.update(self=self._masked(left, [rank - 1], 0), mat2=self._masked(right, [rank - 2], 0))
        return node

    def _lookup(self, node: Node) -> Node | None:
        table, index = ("weight", "indices") if node.op == "embedding" else ("self", "index")
        sizes, axis = node.arguments[table].sizes, node.arguments.get("dim", 0)
        if not sizes or self.is_length(sizes[axis]):
            return None
        others = [(a, b) for d, (a, b) in enumerate(zip(sizes, node.sizes, strict=False)) if d != axis % len(sizes)]
        if node.op == "gather" and any(a is not b and (self.is_length(a) or self.is_length(b)) for a, b in others):
            return None
        node.arguments[index] = self._harmless(node.arguments[index])
        return node

    def _index(self, node: Node) -> Node | None:
        indices = node.arguments["indices"]
        for axis, (index, size) in enumerate(zip(indices, node.arguments["self"].sizes, strict=False)):
            if index is None:
                continue
            if not self.is_plain(size) or not self._lengths_of(index) <= self._lengths_of(node):
                return None
            index = self._harmless(index)
            if self.is_length(size):  # an index counts from the live end, and raises past it
                index = self._op(
                    "where.self", self._op("lt.Scalar", index, 0), self._op("add.Tensor", index, Number(size), 1), index
                )
                is_outside = self._op(
                    "logical_or", self._op("lt.Scalar", index, 0), self._op("ge.Scalar", index, Number(size))
                )
                index = self._op("masked_fill.Scalar", index, is_outside, self.capacity(size))
            indices[axis] = index
        return node

    def _slice(self, node: Node) -> Node | None:
        operand, axis = node.arguments["self"], node.arguments["dim"]
        start, whole, size = node.arguments["start"] or 0, operand.sizes[axis], node.sizes[axis]
        if not (self.is_length(whole) or self._has_length_argument(node)):
            return node
        if node.arguments["step"] != 1 or not self.is_plain(whole) or not self.is_plain(size) or size == 0:
            return None
        if node.arguments["end"] is None or (type(node.arguments["end"]) is int and node.arguments["end"] >= 2**62):
            start = whole - size
        elif type(start) is int and start < 0:
            start = self._clamped(whole + start)
        elif type(start) is not int:
            start = self._wrapped(start, whole)
        return Node("alias", {"self": self._taken(operand, axis, start, size)}, node.meta)

    @staticmethod
    def _clamped(start: Size) -> Size:
        return applied("max", start, 0)

    def _wrapped(self, index: Size, whole: Size) -> Size:
        """An index that counts from the end if it is negative."""
        return self._clamped(index + whole * applied("min", applied("max", index * -1, 0), 1))

    def _select(self, node: Node) -> Node | None:
        operand, axis, index = node.arguments.values()
        whole = operand.sizes[axis]
        if not self.is_length(index) and (not self.is_length(whole) or (index == 0 and self.is_plain(whole))):
            return node
        taken = self._taken(operand, axis, self._wrapped(index, whole), 1)
        return self._op("select.int", taken, axis, 0, like=node) if self.is_plain(whole) else None

    def _cat(self, node: Node) -> Node | None:
        parts, axis = node.arguments["tensors"], node.arguments["dim"] % len(node.sizes)
        if any(len(part.sizes) != len(node.sizes) for part in parts):
            return None
        size = node.sizes[axis]
        if not any(self.is_length(part.sizes[axis]) for part in parts):
            return self._keeps_lengths(node)
        if not all(self.is_plain(each.sizes[axis]) for each in (node, *parts)):
            return None
        joined, start = self._taken(parts[0], axis, 0, size), parts[0].sizes[axis]
        for part in parts[1:]:
            is_later = self._along(self._op("ge.Scalar", self._positions(size, start * -1), 0), axis, len(node.sizes))
            joined = self._op("where.self", is_later, self._taken(part, axis, start * -1, size), joined, like=node)
            start += part.sizes[axis]
        return joined

    def _append(self, node: Node, axis: int) -> Node:
        old, new = node.arguments["tensors"]
        size, added = node.sizes[axis], new.sizes[axis]
        if sum(map(self.is_length, node.sizes)) > 1 or not self.is_plain(size) or not self.is_plain(added):
            raise self._refuse(node)
        self.capacity(size)
        self.rooms[size] = applied("max", self.rooms.get(size, 0), old.sizes[axis] + self.capacity(added))
        return self._op("index_copy", old, axis, self._positions(new.sizes[axis], old.sizes[axis]), new, like=node)

    def _attention(self, node: Node) -> Node | None:
        arguments = node.arguments
        queries, keys = arguments["query"].sizes, arguments["key"].sizes
        mixed = (queries[1], queries[3], keys[1], arguments["value"].sizes[3])
        if any(map(self.is_length, mixed)) or not self.is_plain(queries[2]) or not self.is_plain(keys[2]):
            return None
        arguments.update(queries=self._count(queries[2]), keys=self._count(keys[2]))
        return self._keeps_lengths(node, [keys[2]])
