"""What a trace assumed about the sizes that may vary. The file holds it, so that no call can take a wrong branch."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import Graph

from .. import _native
from .._compat import size_functions
from .._nodes import arguments, aten, source, value_of

if TYPE_CHECKING:
    from .._native import Argument

_LONGEST_TEXT = 200


class Conditions:
    def __init__(self, axes: Sequence[str], symbols: Mapping[str, Any], environment: Any, graph: Graph) -> None:
        """An axis without a symbol was traced at size 1."""
        self._axes = {axis: sympy.Symbol(axis, integer=True) for axis in axes}
        named = {symbol: self._axes[axis] for axis, symbol in symbols.items()}
        found = [sympy.Eq(self._axes[axis], 1) for axis in axes if axis not in symbols]
        found += [guard.expr for guard in environment.guards]
        found += [check.expr for checks in environment.deferred_runtime_asserts.values() for check in checks]
        for symbol in named:
            bounds = environment.var_to_range[symbol]
            found += [symbol >= bounds.lower] if bounds.lower > 1 else []
            found += [symbol <= bounds.upper] if isinstance(bounds.upper, sympy.Integer) else []
            found.append(sympy.Eq(symbol, environment.replace(symbol)))
        found += [sympy.Ne(size, 1) for size in _unsqueezed_sizes(graph)]
        # Any other symbol depends on the data, so what is assumed of it is checked as the graph runs.
        self.about_data = [fact for fact in found if not fact.free_symbols <= {*named, *self._axes.values()}]
        found = [fact for fact in found if fact not in self.about_data]
        facts = dict.fromkeys(_plainer(fact.xreplace(named)) for fact in found)
        # An error quotes the first one that fails.
        self._facts = sorted((fact for fact in facts if fact is not sympy.true), key=lambda fact: len(_text(fact)))
        self.fixed = [axis for axis, symbol in symbols.items() if environment.replace(symbol).is_number]

    def hold_for(self, sizes: Mapping[str, int]) -> bool:
        values = {self._axes[axis]: sympy.Integer(size) for axis, size in sizes.items()}
        try:
            return all(fact.xreplace(values) for fact in self._facts)
        except ZeroDivisionError:
            return False

    def graphs(self) -> list[tuple[str, _native.Graph]]:
        return [(_text(fact)[:_LONGEST_TEXT], self._graph(fact)) for fact in self._facts]

    def _graph(self, fact: Any) -> _native.Graph:
        graph = _native.Graph()
        inputs = {symbol: graph.add_input(_native.InputKind.SIZE) for symbol in self._axes.values()}
        result = _built(fact, graph, inputs)
        assert isinstance(result, _native.NodeRef)
        graph.add_output(result)
        return graph


def assert_in(graph: _native.Graph, fact: Any, symbols: Mapping[Any, "Argument"]) -> None:
    graph.add_node("sym.assert", [_built(fact, graph, symbols), _text(fact)[:_LONGEST_TEXT]])


def _built(term: Any, graph: _native.Graph, symbols: Mapping[Any, "Argument"]) -> "Argument":
    if term.is_Symbol:
        return symbols[term]
    if term.is_Number:
        return int(term) if term.is_Integer else float(term)
    if (op := size_functions().get(type(term))) is None:
        raise NotImplementedError(f"the model assumes something of {term}, and Weft lacks {type(term).__name__}")
    operands = [_built(operand, graph, symbols) for operand in term.args]
    if len(operands) == 1:
        return graph.add_node(op, operands)
    return functools.reduce(lambda first, second: graph.add_node(op, [first, second]), operands)


def _plainer(fact: Any) -> Any:
    """A slice of a table of positions leaves `Min(512, length) == length`, which is `length <= 512`."""
    for least, size in (fact.args, fact.args[::-1]) if isinstance(fact, sympy.Eq) else ():
        if size_functions().get(type(least)) == "sym.min" and size in least.args:
            return sympy.And(*(size <= bound for bound in least.args if bound != size))
    return fact


def _text(fact: Any) -> str:
    return f"{fact.lhs} {fact.rel_op} {fact.rhs}" if fact.is_Relational else str(fact)


def _unsqueezed_sizes(graph: Graph) -> Iterator[Any]:
    """A squeeze keeps an axis that may vary, and notes no assumption. At size 1 all that follows it would differ."""
    for node in graph.nodes:
        if getattr(node.target, "overloadpacket", None) is aten.squeeze:
            shape = value_of(source(node)).shape
            axes = arguments(node).get("dim", range(len(shape))) if shape else []
            sizes = [shape[axis] for axis in ([axes] if isinstance(axes, int) else axes)]
            yield from (size.node.expr for size in sizes if isinstance(size, torch.SymInt))
