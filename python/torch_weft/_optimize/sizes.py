"""Sizes as polynomials in a trace's symbols. They need no algebra system, which is slow to trace with."""

import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import torch

Size: TypeAlias = "int | Polynomial"
# A symbol's number, or a function's name and its two operands.
Atom: TypeAlias = "tuple[int] | tuple[str, Size, Size]"
Terms: TypeAlias = "dict[tuple[Atom, ...], int]"

_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": torch.sym_max,
    "min": torch.sym_min,
}
_SPELLINGS = {"floordiv": "(({})//({}))", "mod": "(({})%({}))", "max": "max({},{})", "min": "min({},{})"}


def _spelled(atom: Atom) -> str:
    return f"s[{atom[0]}]" if len(atom) == 1 else _SPELLINGS[atom[0]].format(*atom[1:])


def _rank(monomial: tuple[Atom, ...]) -> tuple[int, list[str]]:
    return -len(monomial), list(map(_spelled, monomial))


class Polynomial:
    """Never a constant, which is an int. Equal ones are one object. Its repr is Python over the symbols' values `s`."""

    __slots__ = ("__weakref__", "_text", "symbols", "terms")
    _known: ClassVar["weakref.WeakValueDictionary[str, Polynomial]"] = weakref.WeakValueDictionary()
    _text: str
    symbols: frozenset[int]
    terms: Terms

    @classmethod
    def of(cls, terms: Terms) -> Size:
        terms = {monomial: terms[monomial] for monomial in sorted(terms, key=_rank) if terms[monomial]}
        if not any(terms):
            return terms.get((), 0)
        text = "+".join("*".join([str(factor), *map(_spelled, monomial)]) for monomial, factor in terms.items())
        if (made := cls._known.get(text)) is None:
            made = cls._known[text] = cls()
            made._text, made.terms = text, terms
            atoms = [atom for monomial in terms for atom in monomial]
            made.symbols = frozenset().union(*(atom if len(atom) == 1 else symbols_in(atom[1:]) for atom in atoms))
        return made

    def __repr__(self) -> str:
        return self._text

    def __add__(self, other: Size) -> Size:
        return _sum(self, other)

    def __mul__(self, other: Size) -> Size:
        return _product(self, other)

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__


def terms_of(size: Size) -> Terms:
    return size.terms if isinstance(size, Polynomial) else {(): size}


@functools.lru_cache(1024)
def _sum(a: Polynomial, b: Size) -> Size:
    terms = dict(a.terms)
    for monomial, factor in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + factor
    return Polynomial.of(terms)


@functools.lru_cache(1024)
def _product(a: Polynomial, b: Size) -> Size:
    terms: Terms = {}
    for left, x in a.terms.items():
        for right, y in terms_of(b).items():
            monomial = tuple(sorted(left + right, key=_spelled))
            terms[monomial] = terms.get(monomial, 0) + x * y
    return Polynomial.of(terms)


def symbol(number: int) -> Size:
    return Polynomial.of({((number,),): 1})


def symbols_in(sizes: Iterable[Any]) -> frozenset[int]:
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, Polynomial)))


def quotient(size: Size, divisor: Size) -> "Size | None":
    """None unless it divides exactly."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    result: Size = 0
    lead, by = next(iter(terms_of(divisor).items()))
    while size != 0:
        monomial, factor = next(iter(terms_of(size).items()))
        if by == 0 or factor % by or any(lead.count(atom) > monomial.count(atom) for atom in lead):
            return None
        rest = list(monomial)
        for atom in lead:
            rest.remove(atom)
        term = Polynomial.of({tuple(rest): factor // by})
        result, size = result + term, size - term * divisor
    return result


def applied(function: str, a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return int(_FUNCTIONS[function](a, b))
    if function in ("max", "min"):
        if is_never_negative(a - b) or is_never_negative(b - a):
            return a if is_never_negative(a - b) == (function == "max") else b
    elif (exact := quotient(a, b)) is not None:
        return exact if function == "floordiv" else 0
    return Polynomial.of({((function, a, b),): 1})


def is_never_negative(size: Size) -> bool:
    """As far as its signs show. Symbols are at least 2."""
    terms = terms_of(size)
    is_rising = all(factor > 0 and all(len(atom) == 1 for atom in each) for each, factor in terms.items() if each)
    return is_rising and sum(factor * 2 ** len(each) for each, factor in terms.items()) >= 0


def evaluated(size: Size, values: Sequence[Any] | Mapping[int, Any]) -> Any:
    """The values may be numbers, PyTorch's symbolic integers or other sizes."""
    if isinstance(size, int):
        return size
    total: Any = 0
    for monomial, factor in size.terms.items():
        term: Any = factor
        for atom in monomial:
            if len(atom) == 1:
                term = term * values[atom[0]]
                continue
            a, b = evaluated(atom[1], values), evaluated(atom[2], values)
            is_pytorchs = isinstance(a, torch.SymInt) or isinstance(b, torch.SymInt)
            term = term * (_FUNCTIONS[atom[0]](a, b) if is_pytorchs else applied(atom[0], a, b))
        total = total + term
    return total


# A size, and whether it is zero ("=="), is not ("!="), or is at least zero (">=").
Condition: TypeAlias = "tuple[Size, str]"


def holds(condition: Condition, values: Sequence[int]) -> bool:
    value, relation = evaluated(condition[0], values), condition[1]
    return bool(value >= 0 if relation == ">=" else (value == 0) == (relation == "=="))


def solve(conditions: Iterable[Condition], count: int) -> tuple[list[Size], frozenset[int]]:
    """What each symbol is once the equations are used, and the symbols of the equations that could not be."""
    values = [symbol(number) for number in range(count)]
    pending = [size for size, relation in conditions if relation == "=="]
    for _ in range(count):
        pending = [_cancelled(size) for size in (evaluated(each, values) for each in pending) if size != 0]
        found = next((solution for size in pending if (solution := _solved(size))), None)
        if found is None:
            break
        step = [found[1] if number == found[0] else symbol(number) for number in range(count)]
        values = [evaluated(value, step) for value in values]
    return values, symbols_in(evaluated(size, values) for size in pending)


def _cancelled(size: Size) -> Size:
    """Without the symbols that divide it, since none is zero."""
    for number in symbols_in([size]):
        while rest := quotient(size, symbol(number)):
            size = rest
    return size


def _solved(size: Size) -> "tuple[int, Size] | None":
    solutions = []
    for number in sorted(symbols_in([size]), reverse=True):
        factor = terms_of(size).get(((number,),), 0)
        value = quotient(symbol(number) * factor - size, factor)
        if value is not None and number not in symbols_in([value]):
            solutions.append((number, value))
    # A sum is easier to read than a difference.
    return min(solutions, key=lambda solution: min(terms_of(solution[1]).values()) < 0, default=None)


def compiled(expression: str) -> Callable[[Sequence[int]], Any]:
    """`expression` is made of the reprs of sizes."""
    return eval(f"lambda s: {expression}")  # type: ignore[no-any-return]
