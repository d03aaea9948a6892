"""Runs a model's Python without its arithmetic, and builds the graph of the PyTorch functions that it calls."""

import functools
import math
import os
import types
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from .. import _native
from .._compat import OpOverload, OpOverloadPacket, TorchDispatchMode, without_dispatch_modes, wrapper_subclass
from .._compile.importer import DTYPES, runs_on
from .._nodes import tensors_in
from .._quantized import QuantizedWeight
from .devices import attention_on_any_device, autocasts
from .graph import Meta, Node, Uncapturable, dense_meta, order_of
from .integers import Integer, Symbols
from .sizes import Polynomial, Size
from .state import State
from .store import Templates
from .templates import Built, Ref, Step, Template, make_template
from .values import Value

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_CONSTANTS = (int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)
_PYTORCH = os.path.dirname(torch.__file__)
_T: Any = torch.Tensor
# A stand-in knows the answers to these itself.
_OWN_ATTRIBUTES = "dtype device ndim layout requires_grad grad_fn is_leaf is_cpu is_cuda is_meta is_mps is_xpu is_xla "
_OWN_ATTRIBUTES += "is_nested is_sparse is_sparse_csr is_quantized is_mkldnn itemsize"
_OWN_ANSWERS = {getattr(_T, name).__get__ for name in _OWN_ATTRIBUTES.split()}
_OWN_ANSWERS |= {_T.dim, _T.is_floating_point, torch.is_floating_point, _T.is_complex, torch.is_complex}
_OWN_ANSWERS |= {_T.element_size, _T.get_device, _T.is_neg, _T.is_conj}
_READS_VALUES = {_T.__bool__, _T.item, _T.tolist, _T.__int__, _T.__float__, _T.__index__, _T.__contains__}
_READS_VALUES |= {torch.equal, _T.equal, torch.allclose, _T.allclose, torch.is_nonzero, _T.is_nonzero}
_READS_LAYOUT = {_T.stride, _T.is_contiguous}
# Fake tensors would answer these, and wrongly.
_REFUSED = (
    "data_ptr",
    "storage",
    "numpy",
    "array",
    "dlpack",
    "repr",
    "format",
    "copy__",
    "reduce",
    "grad",
    "hook",
    "_base",
)
_MOST_REPLAYED_CALLS = 24
_LARGEST_REPLAYED = 1 << 20


class StandIn(torch.Tensor):
    """A tensor that the traced code has made."""

    value: Value
    tracer: "Tracer"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(
            f"{func} got a tensor that a model kept aside while torch_weft.optimize traced it, and that has no values; "
            "expected the model to keep tensors in attributes, lists or dicts"
        )


class Operand(NamedTuple):
    """A tensor that the graph reads: an argument, a weight or a constant."""

    tensor: torch.Tensor
    value: Value
    order: tuple[int, ...]
    is_dense: bool


class Call(NamedTuple):
    """`arguments` has a Ref for each of the operands."""

    function: Any
    arguments: Any
    operands: list[Value]


class _NoOps(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __init__(self, state: State) -> None:
        super().__init__()
        self._state = state

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._state.is_outside:
            self._state.refuse(f"it runs {func} where no PyTorch function shows")
        return func(*args, **(kwargs or {}))


def rebuilt(encoded: Any, tensor: Callable[[int], Any], size: Callable[[Size], Any]) -> Any:
    """The reverse of Tracer._encoded."""
    if type(encoded) is Ref:
        return tensor(encoded.number)
    if type(encoded) is not tuple:
        return size(encoded) if type(encoded) is Polynomial else encoded
    kind, *items = encoded
    if kind in (float, bool):
        return float.fromhex(items[0]) if kind is float else items[0]
    items = [rebuilt(item, tensor, size) for item in items]
    return kind(*items) if kind in (slice, QuantizedWeight) else kind(items)


@functools.cache
def _name_of(function: Any) -> str:
    """The same in each process, or "" unless it is PyTorch's own."""
    if isinstance(function, (OpOverload, OpOverloadPacket)):
        return str(function) if str(function).startswith(("aten.", "weft.")) else ""
    if isinstance(function, types.FunctionType) and not function.__code__.co_filename.startswith(_PYTORCH):
        return ""
    owner = function.__self__ if isinstance(function, types.MethodWrapperType) else function
    module = getattr(owner, "__module__", None) or getattr(getattr(owner, "__objclass__", None), "__module__", "")
    name = f"{module}.{getattr(owner, '__qualname__', '')}.{getattr(owner, '__name__', '')}.{function.__name__}"
    is_refused = any(word in name.partition(".")[2] for word in _REFUSED) or function.__name__ == "__set__"
    return name if module.partition(".")[0] == "torch" and not is_refused else ""


class Tracer(TorchFunctionMode):
    def __init__(self, state: State, is_quantized: Callable[[], bool]) -> None:
        super().__init__()
        self._is_quantized = functools.cache(is_quantized)
        self.symbols = Symbols()
        self.operands: dict[int, Operand] = {}
        # Calls that read a tensor's values, with their answers.
        self.answers: list[tuple[list[Call], str]] = []
        self.reads_layouts = False
        self.pointwise_ops: set[str] = set()
        self.templates = Templates()
        self.no_ops = _NoOps(state)
        self._state = state
        self._constants: dict[str, Node] = {}
        self._sizes: dict[tuple[int, int, int], Size] = {}

    def add_operand(self, tensor: torch.Tensor, may_vary: bool = False) -> Value:
        """If it `may_vary` its sizes are symbols, shared with equal sizes on the same axis of other operands."""
        is_plain = type(tensor) in PLAIN_TENSORS and runs_on(tensor.device) and tensor.layout == torch.strided
        if not is_plain or tensor.is_nested or tensor.is_neg() or tensor.is_complex() or tensor.dtype not in DTYPES:
            raise Uncapturable(f"it reads a {type(tensor).__name__} of {tensor.dtype} on {tensor.device}")
        if tensor.is_cuda and not self._is_quantized():
            raise Uncapturable("no GPU has run a trace on CUDA tensors, so only a quantised model gets one")
        if tensor.requires_grad and self._state.needs_gradients:
            raise Uncapturable("it needs gradients")
        sizes = tuple(
            self._symbol_for((tensor.dim(), axis, size)) if may_vary and size > 1 else size
            for axis, size in enumerate(tensor.shape)
        )
        has_room = may_vary and _native.has_room(tensor)
        order = tuple(range(tensor.dim())) if has_room else order_of(tensor.shape, tensor.stride())
        meta = dense_meta(tensor.dtype, sizes, order, str(tensor.device))
        value = Value(Node("input", {"number": len(self.operands)}, meta))
        is_dense = not has_room and (tensor.is_contiguous() or _is_dense(tensor, order))
        self.operands[id(tensor)] = Operand(tensor, value, order, is_dense)
        return value

    def operands_on(self, device: torch.device) -> list[Operand]:
        """With the constants that it made moved there."""
        own = set(self._constants.values())
        return [
            each._replace(tensor=each.tensor.to(device)) if each.value.storage.base in own else each
            for each in self.operands.values()
        ]

    def value_of(self, tensor: torch.Tensor) -> Value:
        if type(tensor) is StandIn and tensor.tracer is self:
            return tensor.value
        known = self.operands.get(id(tensor))
        return self.add_operand(tensor) if known is None else known.value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _OWN_ANSWERS and type(args[0]) is StandIn:
            return func(*args)
        if self._state.is_outside:
            return self._run(func, args, kwargs or {})
        self._state.pause()
        try:
            return self._trace(func, args, kwargs or {})
        except Uncapturable as reason:
            self._state.refuse(str(reason))
        finally:
            self._state.resume()

    def _symbol_for(self, key: tuple[int, int, int]) -> Size:
        if key not in self._sizes:
            self._sizes[key] = self.symbols.new(key[2])
        return self._sizes[key]

    def _run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For code whose results outlive the trace."""
        tensors: list[Any] = []
        encoded = self._encoded((args, tuple(kwargs.items())), tensors, lambda tensor: tensor)
        if any(type(tensor) is StandIn for tensor in tensors):
            self._state.refuse("a cached function gets a tensor that the model has made")
        args, named = rebuilt(encoded, tensors.__getitem__, self.symbols.pinned)
        return function(*args, **dict(named))

    def _trace(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function in _OWN_ANSWERS:
            if function == _T.requires_grad.__get__:
                self._state.check(lambda: args[0].requires_grad)
            self._encoded(args[0], [], self.value_of)
            return function(*args)
        if function in (_T.shape.__get__, _T.size, _T.numel, torch.numel, _T.__len__):
            return self._size(function, *args, **kwargs)
        if function is torch.set_grad_enabled or getattr(function, "__name__", "") == "_set_grad_enabled":
            self._state.needs_gradients = args[0]
            return function(*args)
        tensors: list[Any] = []
        arguments = self._encoded((args, tuple(kwargs.items())), tensors, lambda tensor: tensor)
        call = Call(function, arguments, list(map(self.value_of, tensors)))
        if function in _READS_VALUES:
            return self._answer(call)
        if self._state.needs_gradients and any(tensor.requires_grad for tensor in tensors):
            raise Uncapturable("it needs gradients")
        self.reads_layouts |= function in _READS_LAYOUT
        return self._splice(self._template(call), call, tensors)

    def _size(self, function: Any, tensor: torch.Tensor, dim: int | None = None) -> Any:
        sizes: Any = tensor.shape if type(tensor) is QuantizedWeight else self.value_of(tensor).meta.sizes
        if function is _T.__len__:
            return self.symbols.pinned(sizes[0]) if sizes else len(tensor)
        if function in (_T.numel, torch.numel):
            return self.symbols.wrapped(math.prod(sizes))
        return torch.Size(map(self.symbols.wrapped, sizes)) if dim is None else self.symbols.wrapped(sizes[dim])

    def _encoded(self, value: Any, tensors: list[Any], note: Callable[[Any], Any]) -> Any:
        """A hashable form, in which 1, 1.0 and True differ."""
        kind = type(value)
        if kind in (tuple, list, torch.Size):
            return (list if kind is list else tuple, *[self._encoded(item, tensors, note) for item in value])
        if kind is Integer:
            return value.size if value.symbols is self.symbols else int(value)
        if kind in (bool, float):
            return kind, value.hex() if kind is float else value
        if kind in _CONSTANTS:
            return value
        if kind in (slice, QuantizedWeight):
            parts = (value.start, value.stop, value.step) if kind is slice else value.parts()
            return (kind, *[self._encoded(part, tensors, note) for part in parts])
        if isinstance(value, torch.Tensor):
            tensors.append(note(value))
            return Ref(len(tensors) - 1)
        plain: Any
        for plain in (float, int, str, tuple):  # such as NumPy's floats, enums and named tuples
            if isinstance(value, plain):
                return self._encoded(plain(value) if plain is not str else str.__str__(value), tensors, note)
        if value in (float, int, bool):  # as dtypes
            return {float: torch.float64, int: torch.int64, bool: torch.bool}[value]
        raise Uncapturable(f"it gives a {kind.__name__} to a PyTorch function")

    def _template(self, call: Call) -> Template:
        function, metas = call.function, tuple(value.meta for value in call.operands)
        settings = (call.arguments, metas, autocasts())

        def name() -> str:
            if not _name_of(function):
                raise Uncapturable(f"it calls {getattr(function, '__qualname__', function)}")
            return f"{_name_of(function)}{settings}"

        def on_fakes(fakes: list[torch.Tensor], size: Callable[[Size], Any]) -> Any:
            args, named = rebuilt(call.arguments, fakes.__getitem__, size)
            is_attention = function is torch.nn.functional.scaled_dot_product_attention
            return (attention_on_any_device if is_attention else function)(*args, **dict(named))

        values = self.symbols.values
        return self.templates.find((function, settings), name, values, lambda: make_template(on_fakes, metas, values))

    def _splice(self, template: Template, call: Call, tensors: list[Any]) -> Any:
        for condition in template.conditions:
            self.symbols.assume(*condition)
        values: list[Any] = list(call.operands)

        def read(item: Any) -> Any:
            return values[item.number].read() if type(item) is Ref else item

        for step in template.steps:
            arguments = {
                name: list(map(read, item)) if type(item) is list else read(item)
                for name, item in step.arguments.items()
            }
            if step.op == "write":
                values[step.arguments["self"].number].write(arguments["src"])
                values.append(None)
                continue
            if step.is_pointwise:
                self.pointwise_ops.add(step.op)
            node = self._constant(step) if step.op == "constant" else Node(step.op, arguments, step.meta)
            if step.is_view and "self" not in arguments:
                raise Uncapturable(f"Weft has no op {step.op}")
            values.append(Value(node, values[step.arguments["self"].number] if step.is_view else None))
        return self._result(template.result, values, tensors, call, [])

    def _constant(self, step: Step) -> Node:
        key = repr(step)
        if key not in self._constants:
            with without_dispatch_modes():
                tensor = torch.tensor(step.arguments["values"], dtype=step.meta.dtype).view(step.meta.sizes)
                self._constants[key] = self.add_operand(tensor).read()
        return Node("clone", {"self": self._constants[key], "memory_format": None}, step.meta)

    def _result(self, result: Any, values: list[Value], given: list[Any], call: Call, made: list[Any]) -> Any:
        if type(result) is Built:
            items = [self._result(item, values, given, call, made) for item in result.items]
            if result.kind == "QuantizedWeight":
                return QuantizedWeight(*items)
            kinds = {"tuple": tuple, "list": list, "Size": torch.Size}
            return (kinds.get(result.kind) or getattr(torch.return_types, result.kind))(items)
        if type(result) is not Ref:
            return self.symbols.wrapped(result)
        made.append(result)
        if result.number < len(given):
            return given[result.number]
        value = values[result.number]
        value.call = call, len(made) - 1
        meta = value.meta
        tensor: Any = wrapper_subclass(StandIn, (0,) * len(meta.sizes), dtype=meta.dtype, device=meta.device)
        tensor.value, tensor.tracer = value, self
        return tensor

    def _answer(self, question: Call) -> Any:
        """Works out a value that the model branches on. Each later call does so too, so it has to be cheap."""
        calls: dict[int, Call] = {}

        def include(call: Call, depth: int) -> None:
            for value in call.operands:
                elements = self.symbols.value(math.prod(value.meta.sizes))
                if value.storage.writes or elements > _LARGEST_REPLAYED or len(calls) + depth > _MOST_REPLAYED_CALLS:
                    raise Uncapturable("its Python reads values that it has computed")
                if value.call is not None and id(value.call[0]) not in calls:
                    include(value.call[0], depth + 1)
            calls[id(call)] = call

        include(question, 0)
        with without_dispatch_modes():
            tensors = [operand.tensor for operand in self.operands.values()]
            answer = replayed(list(calls.values()), tensors, self.symbols.value)
        self.answers.append((list(calls.values()), repr(answer)))
        return answer


def replayed(calls: list[Call], operands: list[torch.Tensor], size: Callable[[Size], int]) -> Any:
    """The last call's result, from eager PyTorch."""
    results: dict[int, list[torch.Tensor]] = {}
    result = None
    for call in calls:
        tensors = [
            results[id(value.call[0])][value.call[1]]
            if value.call
            else operands[value.storage.base.arguments["number"]]
            for value in call.operands
        ]
        args, named = rebuilt(call.arguments, tensors.__getitem__, size)
        result = call.function(*args, **dict(named))
        results[id(call)] = tensors_in(result)
    return result


def _is_dense(tensor: torch.Tensor, order: tuple[int, ...]) -> bool:
    dense: Meta = dense_meta(tensor.dtype, tuple(tensor.shape), order)
    return all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), dense.strides, strict=True))
