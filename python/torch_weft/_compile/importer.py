"""Turns fx nodes into the engine's graph. Ops keep ATen's names, so this is mostly a matter of arguments."""

import functools
import math
import operator
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node

from .. import _native
from .._compat import OpOverload, formal_arguments, sym_sqrt
from .._native import InputKind, NodeRef, Trait
from .._nodes import (
    SYMBOLIC,
    arguments,
    aten,
    base_of,
    by_name,
    hint,
    hints,
    is_absent,
    is_getitem,
    is_guessed,
    is_mutation,
    is_number,
    is_tensor,
    is_view,
    source,
    tensors_in,
    updates_input,
    value_of,
)
from .._ops import has_trait, name_of
from .counting import counted, mask_ranks, may_count
from .strides import axis_order, is_dense, is_row_major

if TYPE_CHECKING:
    from .._native import Argument, Binding

DTYPES: dict[torch.dtype, _native.DType] = {getattr(torch, dtype.name): dtype for dtype in _native.DType}

_CONVERT = torch.ops.prims.convert_element_type.default
# What Dynamo makes of addcmul_ and its kin. The op exists only once Dynamo has needed it, so it is known by name.
_FMA = "prims.fma.default"
INT4_LINEAR = aten._weight_int4pack_mm_for_cpu.default
# The columns in a block of that op's weight, which PyTorch packs for its own vector code.
_INT4_BLOCKS = {"AVX512": 64, "AVX2": 32}
_STRIDED = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)
ITEM = aten._local_scalar_dense.default
_DETERMINANTS = (aten._linalg_det.default, aten._linalg_slogdet.default)
_OPERATORS = "add sub mul floordiv mod truediv pow neg not_ and_ or_ eq ne lt le gt ge"
_RENAMED: dict[Any, str] = {
    **{getattr(operator, name): f"sym.{name.rstrip('_')}" for name in _OPERATORS.split()},
    **{getattr(torch, f"sym_{name}"): f"sym.{name}" for name in ("max", "min", "float", "int", "not")},
    math.floor: "sym.floor",
    math.ceil: "sym.ceil",
    math.trunc: "sym.int",
    math.sqrt: "sym.sqrt",
    sym_sqrt: "sym.sqrt",
    torch.sym_sum: "sym.add",
    operator.getitem: "getitem",
    _CONVERT: "_to_copy",
    aten.copy_.default: "copy",
    aten.lift_fresh_copy.default: "clone",
    INT4_LINEAR: "weft.int4_linear",
    aten.as_strided.default: "weft.as_strided",
    aten.as_strided_copy.default: "weft.as_strided",
    aten.as_strided_scatter.default: "weft.as_strided_scatter",
}
_TAKE_COMPLEX = {op.name for op in _native.definitions() if op.has(Trait.TAKES_COMPLEX)}
_PLACEMENT = ("device", "layout", "memory_format")


@functools.cache
def engine_name(target: Any) -> str | None:
    name = "addcmul" if str(target) == _FMA else _RENAMED.get(target)
    if name is None and isinstance(target, OpOverload):
        name = name_of(target)
        if torch.Tag.view_copy in target.tags:  # the engine's views are values, and share no memory with an output
            name = name.replace("_copy", "")
    return name if name == "getitem" or (name is not None and _native.has_op(name)) else None


def engine_arguments(op: OpOverload, named: dict[str, Any], result_dtype: torch.dtype | None) -> dict[str, Any]:
    if op is _CONVERT:
        return engine_arguments(aten._to_copy.default, by_name(aten._to_copy.default, [named["a"]], named), None)
    if op is INT4_LINEAR:
        block = _INT4_BLOCKS.get(torch.backends.cpu.get_cpu_capability())
        return named | {"block": block or 32, "by_halves": block is not None}
    # A schema gives its default dtype as a number, and a factory without one follows a global setting.
    dtype = named.get("dtype")
    has_tensor = any(str(formal.type) == "Tensor" for formal in formal_arguments(op))
    is_factory = not has_tensor or ("device" in named and "self" not in named)
    if isinstance(dtype, int) or (dtype is None and "dtype" in named and is_factory):
        named = named | {"dtype": result_dtype}
    return {name: None if name in _PLACEMENT else value for name, value in named.items()}


def runs_on(device: torch.device) -> bool:
    return device.type in ("cpu", "weft") or (device.type == "cuda" and _native.is_cuda_named())


def is_lazy(tensor: torch.Tensor) -> bool:
    """Its memory holds other values than it shows."""
    return tensor.is_conj() or tensor.is_neg()


def _tensor_obstacle(tensor: torch.Tensor, op: str, is_result: bool) -> str | None:
    if not runs_on(tensor.device):
        return f"a tensor is on {tensor.device}"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "a tensor is not strided"
    if tensor.dtype not in DTYPES or (tensor.dtype.is_complex and op not in _TAKE_COMPLEX and not is_result):
        return f"a tensor is {tensor.dtype}"
    return None


def _is_plain(argument: Any) -> bool:
    if isinstance(argument, Node):
        return is_tensor(argument) or is_number(argument) or is_absent(argument)
    if isinstance(argument, (list, tuple)):
        return all(map(_is_plain, argument))
    if isinstance(argument, int):
        return -(2**63) <= argument < 2**63
    if isinstance(argument, torch.dtype):
        return argument in DTYPES
    return argument is None or isinstance(
        argument, (float, complex, str, torch.device, torch.layout, torch.memory_format)
    )


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _default_dtype(node: Node) -> torch.dtype:
    """As it was when the node was traced, if its result tells. A backward graph is compiled later."""
    floats = (tensor.dtype.to_real() for tensor in tensors_in(value_of(node)) if _is_inexact(tensor))
    return next(floats, torch.get_default_dtype())


def _uses_default_dtype(node: Node, operands: list[torch.Tensor]) -> bool:
    """Integers become floats of the default dtype here, which in the engine is always float32."""
    if not operands or any(map(_is_inexact, operands)) or node.target is _CONVERT:
        return False
    numbers = [value_of(item) if isinstance(item, Node) else item for item in (*node.args, *node.kwargs.values())]
    return not any(isinstance(number, torch.dtype) for number in numbers) and (
        any(isinstance(number, (float, torch.SymFloat)) for number in numbers)
        or any(map(_is_inexact, tensors_in(value_of(node))))
    )


def _strided_operand(node: Node) -> Node:
    """as_strided sees the whole storage, so it reads the base of a view."""
    operand = source(node)
    base = base_of(operand)
    is_whole = node.target is aten.as_strided.default and value_of(base).dtype == value_of(operand).dtype
    return base if is_whole else operand


def _has_known_strides(node: Node) -> bool:
    operand = value_of(_strided_operand(node))
    offsets = [operand.storage_offset()]
    if arguments(node)["storage_offset"] is None:
        offsets = (
            [value_of(source(node)).storage_offset() - offsets[0]] if _strided_operand(node) != source(node) else []
        )
    return all(isinstance(number, int) for number in (*offsets, *(() if is_dense(operand) else operand.stride())))


def obstacle(node: Node) -> str | None:
    """Why the engine cannot run a node, as far as that shows without its sizes."""
    if is_getitem(node):
        return obstacle(source(node)) if source(node).op == "call_function" else "it takes apart an input"
    op = engine_name(node.target)
    if op is None or value_of(node) is None:
        return "Weft has no such op"
    return operand_obstacle(node, op)


def operand_obstacle(node: Node, op: str) -> str | None:
    if is_mutation(node) and not updates_input(node):
        return "it writes in place"
    if not _is_plain((*node.args, *node.kwargs.values())) or node.kwargs.get("pin_memory"):
        return "Weft does not take one of its arguments"
    operands = tensors_in([value_of(operand) for operand in node.all_input_nodes])
    if op.startswith("sym.") and operands:
        return "it is Python arithmetic on a tensor"
    for index, tensor in enumerate((*operands, *tensors_in(value_of(node)))):
        if reason := _tensor_obstacle(tensor, op, is_result=index >= len(operands)):
            return reason
    sees_memory = node.target in _STRIDED or is_mutation(node)
    if sees_memory and any(is_lazy(value_of(each)) for each in (source(node), base_of(source(node)))):
        return "a tensor is a lazy conjugate or negation"
    if len({tensor.device for tensor in tensors_in(value_of(node))}) > 1:
        return "its results are on several devices"
    if (default := _default_dtype(node)) != torch.float32 and _uses_default_dtype(node, operands):
        return f"the default dtype is {default}"
    if node.target in _STRIDED and not _has_known_strides(node):
        return "its operand's strides change between calls"
    return None


def needs_count(node: Node) -> bool:
    """A single value is put under one mask by a choice, with no positions."""
    named = arguments(node) if may_count(node) else {}
    is_choice = "values" in named and hints(value_of(named["values"]).shape).count(1) == value_of(named["values"]).dim()
    return bool(named) and not (is_choice and sum(index is not None for index in named["indices"]) == 1)


class Importer:
    """Builds one engine graph. Whatever a node reads from outside `members` becomes an input."""

    def __init__(
        self,
        members: Container[Node],
        is_frozen: Callable[[Node], bool],
        item: "Callable[[_native.Graph, NodeRef], Argument] | None" = None,
    ) -> None:
        """With `item`, which makes a number of a tensor, sizes may depend on the data."""
        self._item = item
        self.graph = _native.Graph()
        self.inputs: list[Node] = []
        self.frozen: list[Node] = []
        self._members = members
        self._is_frozen = is_frozen
        self._bindings: list[Binding] = []
        self._refs: dict[Node, NodeRef] = {}
        self.origins: dict[int, Node] = {}
        self._has_guessed_sizes = False

    def ref(self, node: Node) -> NodeRef:
        # From the base upwards, since a chain of views may be longer than Python's stack.
        chain = [node]
        while chain[-1] not in self._refs and self._is_view_of_member(chain[-1]):
            chain.append(source(chain[-1]))
        for link in reversed(chain):
            if link not in self._refs:
                self._refs[link] = self._add_op(link) if link in self._members else self._add_input(link)
        return self._refs[node]

    def overwrite(self, copy: Node) -> None:
        """Adds the output for a copy_ into one of the graph's inputs."""
        self.ref(source(copy))
        self.graph.add_output(self.ref(copy), overwrites_input=self.inputs.index(source(copy)))

    def probe(self, is_on_cpu: bool = True) -> tuple[Node, str] | None:
        """The first node that the engine turns down at the traced sizes, and why."""
        failure = self.graph.probe(self._bindings, is_on_cpu)
        if failure is None or failure.node not in self.origins:
            return None
        # Other errors are the user's, to be raised by the call, unless they come from a wrong guess.
        if not failure.unsupported and not self._has_guessed_sizes:
            return None
        node = self.origins[failure.node]
        return source(node) if is_getitem(node) else node, failure.message

    def element_cost(self, node: Node) -> int | None:
        """In additions for each element, or None unless the node is element-wise."""
        self.graph.add_output(self.ref(node))
        return self.graph.element_cost(self._bindings)

    def _is_view_of_member(self, node: Node) -> bool:
        return node in self._members and is_view(node) and source(node) in self._members

    def _add_input(self, node: Node) -> NodeRef:
        value = value_of(node)
        self.inputs.append(node)
        self._has_guessed_sizes |= any(map(is_guessed, value.shape if is_tensor(node) else [value]))
        if is_tensor(node):
            self._bindings.append((DTYPES[value.dtype], hints(value.shape)))
            if not self._is_frozen(node):
                return self.graph.add_input(InputKind.TENSOR)
            self.frozen.append(node)
            return self.graph.add_input(InputKind.FROZEN_TENSOR)
        readers = [user for user in node.users if user.op != "output"]
        if readers and all(
            has_trait(user.target, Trait.RUN_TIME_OPERAND) and node not in (user.args[0], *user.kwargs.values())
            for user in readers
        ):
            dtypes = {bool: torch.bool, int: torch.int64, float: torch.float64}
            self._bindings.append((DTYPES[dtypes[type(hint(value))]], []))
            return self.graph.add_input(InputKind.NUMBER)
        self._bindings.append(hint(value))
        return self.graph.add_input(InputKind.SIZE)

    def _emit(self, origin: Node, op: str, args: "list[Argument]") -> NodeRef:
        ref = self.graph.add_node(op, args)
        self.origins[ref.node] = origin
        return ref

    def _convert(self, argument: Any) -> "Argument":
        if isinstance(argument, Node):
            return None if is_absent(argument) else self.ref(argument)
        if isinstance(argument, (list, tuple)):
            return [self._convert(item) for item in argument]
        if isinstance(argument, torch.dtype):
            return DTYPES[argument]
        if isinstance(argument, complex):
            return self.graph.add_node("weft.complex_number", [argument.real, argument.imag])
        assert argument is None or isinstance(argument, (int, float, str))
        return argument

    def _add_op(self, node: Node) -> NodeRef:
        if self._item is not None and (needs_count(node) or node.target is ITEM):
            return self._add_counted(node, self._item)
        op = engine_name(node.target)
        assert op is not None
        if node.target is torch.sym_sum:
            terms = node.args[0] if isinstance(node.args[0], (list, tuple)) else node.args
            total = self._emit(node, op, [0, 0])
            for term in terms:
                total = self._emit(node, op, [total, self._convert(term)])
            return total
        if op == "addcmul" and str(node.target) == _FMA:
            first, second, addend = map(self._convert, node.args)
            return self._emit(node, op, [addend, first, second, 1])
        if node.target is aten.lift_fresh_copy.default:
            return self._emit(node, op, [self.ref(source(node)), None])
        if node.target in _STRIDED:
            return self._emit(node, op, self._strided_arguments(node))
        if not isinstance(node.target, OpOverload):
            return self._emit(node, op, [*map(self._convert, node.args)])
        named = engine_arguments(node.target, arguments(node), getattr(value_of(node), "dtype", None))
        if node.target in _DETERMINANTS:
            named["of_transpose"] = is_row_major(value_of(source(node)))
        return self._emit(node, op, list(map(self._convert, named.values())))

    def _add_counted(self, node: Node, item: "Callable[[_native.Graph, NodeRef], Argument]") -> NodeRef:
        emit = functools.partial(self._emit, node)

        def read(count: Any) -> "Argument":
            return item(self.graph, emit("_to_copy", [emit("view", [count, []]), DTYPES[torch.int64]]))

        args = list(map(self._convert, arguments(node).values()))
        if node.target is ITEM:
            return emit("sym.add", [read(args[0]), 0])
        assert isinstance(node.target, OpOverload)
        return emit(*counted(name_of(node.target), args, mask_ranks(node), emit, read))

    def _strided_arguments(self, node: Node) -> "list[Argument]":
        operand = _strided_operand(node)
        traced, named = value_of(operand), arguments(node)
        offset = self._convert(named["storage_offset"])
        if offset is None:
            offset = hint(value_of(source(node)).storage_offset()) - hint(traced.storage_offset())
        elif traced.storage_offset() != 0:
            offset = self._emit(node, "sym.sub", [offset, traced.storage_offset()])
        strides: list[Argument] = list(traced.stride())
        if any(isinstance(stride, SYMBOLIC) for stride in strides):
            step: Argument = 1
            for axis in reversed(axis_order(traced)):
                strides[axis] = step
                step = self._emit(node, "sym.mul", [step, self._emit(node, "sym_size.int", [self.ref(operand), axis])])
        rest = [self._convert(named[name]) for name in ("src", "size", "stride") if name in named]
        return [self.ref(operand), strides, *rest, offset]
