"""The integers that a traced model sees in place of sizes. What it asks of one becomes a condition of the trace."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from .sizes import Condition, Polynomial, Size, applied, evaluated, is_never_negative, symbol


class Symbols:
    """One trace's symbols, with the values that they have now."""

    def __init__(self) -> None:
        self.values: list[int] = []
        self.conditions: dict[Condition, None] = {}

    def new(self, value: int) -> Size:
        self.values.append(value)
        return symbol(len(self.values) - 1)

    def value(self, size: Size) -> int:
        return int(evaluated(size, self.values))

    def wrapped(self, size: Size) -> Any:
        return Integer(size, self) if isinstance(size, Polynomial) else size

    def assume(self, size: Size, relation: str) -> None:
        if isinstance(size, Polynomial) and not (relation == ">=" and is_never_negative(size)):
            self.conditions[size, relation] = None

    def pinned(self, size: Size) -> int:
        value = self.value(size)
        self.assume(size - value, "==")
        return value

    def is_zero(self, size: Size) -> bool:
        answer = self.value(size) == 0
        self.assume(size, "==" if answer else "!=")
        return answer

    def is_negative(self, size: Size) -> bool:
        answer = self.value(size) < 0
        self.assume(-1 - size if answer else size, ">=")
        return answer


def _operator(on_sizes: Callable[["Symbols", Size, Size], Any], plain: Any, is_reflected: bool = False) -> Any:
    def method(self: "Integer", other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        if type(other) not in (int, bool, Integer):
            return plain(other, int(self)) if is_reflected else plain(int(self), other)
        theirs = other.size if type(other) is Integer else int(other)
        operands = (theirs, self.size) if is_reflected else (self.size, theirs)
        return self.symbols.wrapped(on_sizes(self.symbols, *operands))

    return method


def _pair(on_sizes: Callable[[Size, Size], Size], plain: Any) -> tuple[Any, Any]:
    return _operator(lambda _, a, b: on_sizes(a, b), plain), _operator(lambda _, a, b: on_sizes(a, b), plain, True)


def _pinning(name: str) -> Any:
    def method(self: "Integer", *operands: Any) -> Any:
        if any(isinstance(operand, torch.Tensor) for operand in operands):
            return NotImplemented
        value: Any = int(self)
        operands = tuple(int(operand) if type(operand) is Integer else operand for operand in operands)
        return getattr(float(value) if float in map(type, operands) else value, name)(*operands)

    return method


class Integer(torch.SymInt):
    """PyTorch's functions take it as a SymInt, and `isinstance` also as an int, so that code takes its usual path."""

    def __init__(self, size: Polynomial, symbols: Symbols) -> None:
        self.size, self.symbols = size, symbols

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return int

    def __int__(self) -> int:
        return self.symbols.pinned(self.size)

    def __bool__(self) -> bool:
        return not self.symbols.is_zero(self.size)

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __sym_max__(self, other: Any) -> Any:
        return max(self, other)

    def __sym_min__(self, other: Any) -> Any:
        return min(self, other)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(int):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(int(self), name)

    __index__ = __int__
    __add__, __radd__ = _pair(operator.add, operator.add)
    __sub__, __rsub__ = _pair(operator.sub, operator.sub)
    __mul__, __rmul__ = _pair(operator.mul, operator.mul)
    __floordiv__, __rfloordiv__ = _pair(lambda a, b: applied("floordiv", a, b), operator.floordiv)
    __mod__, __rmod__ = _pair(lambda a, b: applied("mod", a, b), operator.mod)
    __eq__ = _operator(lambda symbols, a, b: symbols.is_zero(a - b), operator.eq)
    __ne__ = _operator(lambda symbols, a, b: not symbols.is_zero(a - b), operator.ne)
    __lt__ = _operator(lambda symbols, a, b: symbols.is_negative(a - b), operator.lt)
    __gt__ = _operator(lambda symbols, a, b: symbols.is_negative(b - a), operator.gt)
    __le__ = _operator(lambda symbols, a, b: not symbols.is_negative(b - a), operator.le)
    __ge__ = _operator(lambda symbols, a, b: not symbols.is_negative(a - b), operator.ge)


_BINARY = ("truediv", "pow", "divmod", "and", "or", "xor", "lshift", "rshift")
_UNARY = ("abs", "float", "hash", "repr", "str", "format", "round", "trunc", "floor", "ceil", "invert", "reduce_ex")
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_UNARY):
    setattr(Integer, f"__{_name}__", _pinning(f"__{_name}__"))
