"""What one call of a PyTorch function does, in the engine's ops, for operands of given dtypes, layouts and devices.

PyTorch works that out on fake tensors, in milliseconds. A model makes the same few calls over and over, so each is
worked out once, and kept on disk. A template depends on nothing but its key, and the model's own Python always runs,
so no change to a model can meet a stale one.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._compat import (
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    TorchDispatchMode,
    is_mutable,
    python_dispatcher,
    size_conditions,
    size_functions,
    size_symbol,
    without_dispatch_modes,
)
from .._compile.importer import DTYPES, engine_arguments, engine_name, runs_on
from .._compile.whole_ops import keeping_ops_whole
from .._native import Trait
from .._nodes import aten, by_name, tensors_in
from .._ops import aten_op, has_trait, name_of
from .._quantized import QuantizedWeight
from .graph import Meta, Uncapturable
from .sizes import Condition, Polynomial, Size, applied, evaluated, symbol

_LARGEST_CONSTANT = 4096


class Ref(NamedTuple):
    """One of a template's values: its operands come first, and then each step's result."""

    number: int


class Step(NamedTuple):
    """`op` is the engine's, or "constant", or "write", which gives `self` the value `src`."""

    op: str
    arguments: dict[str, Any]
    meta: Any
    is_view: bool = False
    is_pointwise: bool = False


class Built(NamedTuple):
    """A result that is put together from others: a tuple, a list, one of torch.return_types or a QuantizedWeight."""

    kind: str
    items: list[Any]


@dataclasses.dataclass
class Template:
    conditions: list[Condition]
    steps: list[Step]
    result: Any


def make_template(call: Callable[[Any, Any], Any], operands: Sequence[Meta], values: Sequence[int]) -> Template:
    """`call(tensors, size)` makes the call, where `size` turns a Size into PyTorch's."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    environment = ShapeEnv()
    symbols = _Symbols(environment, values)
    with (
        without_dispatch_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        python_dispatcher(),
        keeping_ops_whole(),
        FakeTensorMode(shape_env=environment),
    ):
        fakes = [
            torch.empty_strided([*map(symbols.given, sizes)], [*map(symbols.given, strides)], dtype=dtype, device=at)
            for dtype, sizes, strides, at in operands
        ]
        recorder = _Recorder(fakes, symbols)
        with recorder:
            result = call(fakes, symbols.given)
        result = recorder.encoded_result(result)
    for guard in size_conditions(environment):
        symbols.assume(guard)
    return Template(list(symbols.conditions), recorder.steps, result)


class _Symbols:
    """Translates sizes to PyTorch's and back."""

    def __init__(self, environment: Any, values: Sequence[int]) -> None:
        self._environment, self._values = environment, values
        self._given: dict[int, Any] = {}
        self._numbers: dict[Any, int] = {}
        self.conditions: dict[Condition, None] = {}

    def given(self, size: Size) -> Any:
        for number in sorted(size.symbols - self._given.keys()) if isinstance(size, Polynomial) else ():
            own = size_symbol(self._environment, f"size{number}", self._values[number], may_be_one=False)
            self._given[number] = self._environment.create_symintnode(own, hint=self._values[number])
            self._numbers[own] = number
        return evaluated(size, self._given)

    def number(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return self._size(value.node.expr)
        if isinstance(value, torch.SymFloat):
            return float(self._pinned(value.node.expr))
        return bool(value) if isinstance(value, torch.SymBool) else value

    def assume(self, condition: Any) -> None:
        name = size_functions().get(type(condition), "").removeprefix("sym.")
        if name == "and":
            for part in condition.args:
                self.assume(part)
        elif name == "or":
            self.assume(next(part for part in condition.args if self._now(part)))
        elif name in ("eq", "ne", "lt", "le", "gt", "ge") and all(side.is_integer for side in condition.args):
            a, b = map(self._size, condition.args)
            forms = {"eq": (a - b, "=="), "ne": (a - b, "!="), "ge": (a - b, ">="), "le": (b - a, ">=")}
            self.conditions[(forms | {"gt": (a - b - 1, ">="), "lt": (b - a - 1, ">=")})[name]] = None
        else:
            self._pinned(condition)

    def _now(self, expression: Any) -> Any:
        if not expression.free_symbols <= self._numbers.keys():
            raise Uncapturable("a size depends on a tensor's values")
        return expression.subs({own: self._values[self._numbers[own]] for own in expression.free_symbols})

    def _pinned(self, expression: Any) -> Any:
        value = self._now(expression)
        for number in map(self._numbers.__getitem__, expression.free_symbols):
            self.conditions[symbol(number) - self._values[number], "=="] = None
        return value

    def _size(self, expression: Any) -> Size:
        if expression in self._numbers:
            return symbol(self._numbers[expression])
        name = size_functions().get(type(expression), "").removeprefix("sym.")
        is_known = name in ("add", "mul", "floordiv", "mod", "max", "min") or (
            name == "pow" and expression.args[1].is_Integer and expression.args[1] > 0
        )
        if not is_known or not all(part.is_integer for part in expression.args):
            return int(self._pinned(expression))
        first, *rest = map(self._size, expression.args)
        if name == "pow":
            name, rest = "mul", [first] * (int(expression.args[1]) - 1)
        for other in rest:
            first = first + other if name == "add" else first * other if name == "mul" else applied(name, first, other)
        return first


class _Recorder(TorchDispatchMode):
    def __init__(self, operands: Sequence[torch.Tensor], symbols: _Symbols) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._symbols = symbols
        self._first = len(operands)
        # The tensors are held, so that their ids stay theirs.
        self._refs = {id(tensor): (Ref(number), tensor) for number, tensor in enumerate(operands)}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if QuantizedWeight in types:
            return NotImplemented
        kwargs = kwargs or {}
        is_unknown = func.namespace == "aten" and engine_name(func) is None
        if is_unknown and func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:  # a quantised weight calls it from below autograd, which would have done this
                return func.decompose(*args, **kwargs)
        if func is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            return self._constant(args[0], func(*args))
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags) and (
            func is not aten.index.Tensor or any(i is not None and i.element_size() == 1 for i in args[1])
        ):
            raise Uncapturable(f"what {func} gives depends on a tensor's values")
        result = func(*args, **kwargs)
        if tensors_in(result):
            self._record(func, by_name(func, args, kwargs), result)
        elif func.namespace != "prim" and not name_of(func).startswith(("sym_", "is_", "_assert_tensor_metadata")):
            raise Uncapturable(f"Weft has no op {func}")
        return result

    def encoded_result(self, value: Any) -> Any:
        if isinstance(value, QuantizedWeight):
            return Built("QuantizedWeight", list(map(self.encoded_result, value.parts())))
        if isinstance(value, (tuple, list)):
            return Built(type(value).__name__, list(map(self.encoded_result, value)))
        return self._encoded(value)

    def _encoded(self, value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return list(map(self._encoded, value))
        if isinstance(value, torch.Tensor):
            if id(value) not in self._refs:
                raise Uncapturable("a PyTorch function uses a tensor of its own")
            return self._refs[id(value)][0]
        value = self._symbols.number(value)
        is_large = isinstance(value, int) and not -(2**63) <= value < 2**63
        if is_large or not isinstance(value, (int, float, str, Polynomial, torch.dtype, type(None))):
            raise Uncapturable(f"Weft does not take a {type(value).__name__} as an argument")
        return value

    def _meta(self, tensor: torch.Tensor) -> Meta:
        is_plain = runs_on(tensor.device) and tensor.layout == torch.strided and not tensor.is_neg()
        if not is_plain or tensor.dtype not in DTYPES or tensor.is_complex() or tensor.requires_grad:
            raise Uncapturable(f"it makes a {tensor.dtype} tensor on {tensor.device}")
        sizes, strides = (tuple(map(self._symbols.number, each)) for each in (tensor.shape, tensor.stride()))
        return Meta(tensor.dtype, sizes, strides, str(tensor.device))

    def _add(self, step: Step, result: Any = None) -> Ref:
        self.steps.append(step)
        ref = Ref(self._first + len(self.steps) - 1)
        self._refs[id(result)] = ref, result
        return ref

    def _constant(self, tensor: torch.Tensor, fake: torch.Tensor) -> torch.Tensor:
        if math.prod(fake.shape) > _LARGEST_CONSTANT:
            raise Uncapturable(f"it makes a tensor from a list of more than {_LARGEST_CONSTANT} numbers")
        with without_dispatch_modes():
            values = tensor.flatten().tolist()
        self._add(Step("constant", {"values": values}, self._meta(fake)), fake)
        return fake

    def _record(self, func: OpOverload, named: dict[str, Any], result: Any) -> None:
        writes = is_mutable(func)
        functional = _functional_form(func) if writes else func
        op = engine_name(functional)
        if op is None or op.startswith("weft.as_strided") or named.get("pin_memory"):
            raise Uncapturable(f"Weft has no op {func}")
        if has_trait(op, Trait.RANDOM) or named.get("training") is True:
            raise Uncapturable(f"{func} draws numbers or updates statistics")
        is_several = isinstance(result, (tuple, list))
        given = engine_arguments(functional, named, None if is_several else result.dtype)
        arguments = {name: self._encoded(value) for name, value in given.items()}
        meta = [item if item is None else self._meta(item) for item in result] if is_several else self._meta(result)
        step = Step(op, arguments, meta, func.is_view or op == "_unsafe_view", torch.Tag.pointwise in functional.tags)
        if writes:
            value = self._add(step)
            # The functional op's result may have another dtype.
            value = self._add(Step("copy", {"self": arguments["self"], "src": value, "non_blocking": False}, meta))
            self._add(Step("write", {"self": arguments["self"], "src": value}, None))
            return
        whole = self._add(step, result)
        for index, item in enumerate(result if is_several else ()):
            self._add(Step("getitem", {"self": whole, "index": index}, meta[index], step.is_view), item)


def _functional_form(func: OpOverload) -> Any:
    packet, dot, overload = name_of(func).partition(".")
    if not packet.endswith("_") or packet.endswith("__") or torch.Tag.inplace_view in func.tags:
        return None
    return aten_op(packet[:-1] + dot + overload)
