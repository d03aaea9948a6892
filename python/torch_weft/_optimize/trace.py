"""One way through a module's Python: when a call takes it, and how to run such a call without that Python."""

import collections
import contextlib
import gc
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .. import _native
from .._compat import call_with_hooks, formal_arguments
from .._compile.importer import DTYPES
from .._compile.program import segment_place
from .._ops import aten_op
from .._quantized import QuantizedWeight
from .devices import autocasts, device_for
from .graph import Node, Uncapturable, in_order, mapped, order_of
from .lengths import Unpaddable, appends_in
from .objects import Arguments, Path, Results
from .simplify import simplified
from .sizes import Polynomial, Size, compiled, evaluated, solve, symbols_in
from .state import State, Verdict, restore
from .tracer import Operand, Tracer, replayed
from .values import Value
from .variant import Computation, Variant
from .weights import SharedConstants, Weights


class Match(NamedTuple):
    tensors: list[torch.Tensor]
    objects: list[Any]
    values: list[int]


class Output(NamedTuple):
    """A root's result or an operand, and the views to take of it."""

    is_root: bool
    number: int
    views: Sequence[Node] = ()


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """A trace's many small objects would set off a collection of the whole heap, which takes longer than the trace."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def modes_now() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocasts(), torch.get_default_dtype()


class Trace:
    """Making one leaves the module and the arguments as they were. It raises Uncapturable, or the module's error."""

    def __init__(
        self,
        module: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        varying: Container[Path],
        shared: SharedConstants | None,
        opaque: tuple[type, ...],
    ) -> None:
        self._modes, self._shared = modes_now(), shared
        if torch.get_default_dtype() != torch.float32:
            raise Uncapturable(f"the default dtype is {torch.get_default_dtype()}")
        state = State(opaque)
        tracer = Tracer(state, lambda: any(isinstance(weight, QuantizedWeight) for weight in module.parameters()))
        arguments = Arguments(tracer, state, varying)
        changed = None
        try:
            args, kwargs = arguments.take(args, kwargs)
            state.note(module)
            with tracer.no_ops, tracer, state.watching():
                result = call_with_hooks(module, *args, **kwargs)
            if state.refusal or modes_now() != self._modes:
                raise Uncapturable(state.refusal or "it leaves a mode switched")
            changed = state.changed()
            in_arguments = [noted for noted in arguments.containers if noted.differences()]
            results = Results(arguments, state, result, [*changed, *in_arguments])
            self._gather(tracer, arguments, [tracer.value_of(tensor) for tensor in results.tensors])
        finally:
            tracer.templates.close()
            for noted in state.changed(checks=False) if changed is None else changed:
                restore(noted.container, noted.old)
            arguments.restore()
        # The state that it found is gone once it has run, or an argument is part of that state.
        given = (*arguments.tensors, *arguments.objects)
        self.is_for_once = bool(changed) or any(id(each) in state.objects for each in given)
        self.integers = arguments.integers
        self._match, self._finish, self._symbols = arguments.match, results.finish, arguments.symbols
        self._guard = state.guard()
        self.is_gone = False

    def _gather(self, tracer: Tracer, arguments: Arguments, values: list[Value]) -> None:
        operands, count = list(tracer.operands.values()), len(arguments.tensors)
        self._first = tracer.symbols.values
        self._answers = tracer.answers
        conditions = list(tracer.symbols.conditions)
        self._holds = compiled(" and ".join(f"{size} {relation} 0" for size, relation in conditions) or "True")
        solved, unsolved = solve(conditions, len(self._first))

        exposed = self._place_outputs(values)
        written = [number for number, operand in enumerate(operands) if operand.value.storage.writes]
        roots = [value.read() for value in (*exposed, *(operands[number].value for number in written))]
        now = tracer.symbols.value
        device = device_for(roots, now)
        operands = tracer.operands_on(device)
        roots = simplified(roots, solved)
        orders = [order_of([*map(now, value.meta.sizes)], [*map(now, value.meta.strides)]) for value in exposed]
        viewed = {output.number for output in self._outputs if output.views and not output.is_root}
        relied_on = set(range(len(operands))) if tracer.reads_layouts else viewed.union(written)
        if not all(operands[number].is_dense for number in relied_on):
            raise Uncapturable("it writes to, returns a view of or asks for the strides of a tensor that has gaps")

        self._weights = [operand.tensor for operand in operands[count:]]
        patterns = [_pattern(operand, number in relied_on) for number, operand in enumerate(operands)]
        self._patterns = _native.TensorPatterns(patterns[:count], len(self._first))
        # A quantised weight's parts are its own, and nothing is made from them.
        products = [node for node in in_order(roots) if node.op == "weft.quantized_linear"]
        parts = {node.arguments[name].arguments.get("number") for node in products for name in ("codes", "scales")}
        watched = [number for number in range(count, len(operands)) if number not in parts]
        frozen = [number for number in watched if number not in written] if self._shared else []
        self._watched = Weights(
            [operands[number].tensor for number in watched],
            [patterns[number] for number in watched],
            [operands[number].tensor for number in frozen],
            self._shared,
        )
        self._written = written
        self._overlap_places = _native.Slots(list(range(len(operands)))), _native.Slots(written)

        kept = {output.number for output in self._outputs if not output.is_root}.union(written)
        appends = appends_in(roots, set(range(count)) - kept)
        has_views = {output.number for output in self._outputs if output.views and output.is_root}
        appends = {
            node: append
            for node, append in appends.items()
            if roots.count(node) == 1 and roots.index(node) < len(orders) and roots.index(node) not in has_views
        }
        names = {number: self._shared.name_of(operands[number].tensor) for number in frozen} if self._shared else {}
        self.computation = Computation(
            roots, orders, written, appends, count, self._weights, names, tracer.pointwise_ops, device
        )
        self._free = symbols_in(solved) - unsolved
        self._growing = self._free & self._cache_symbols(operands[:count], values, solved)
        self._lengths = self._growing
        self._variants: dict[frozenset[int], Variant] = {}

    def _place_outputs(self, values: list[Value]) -> list[Value]:
        """Gives the values that the engine has to return. Those that share memory are views of one."""
        sharing = collections.Counter(value.storage for value in set(values))
        roots: dict[Value, int] = {}
        self._outputs = []
        for value in values:
            base = value
            is_operand = value.storage.base.op == "input"
            while base.parent is not None and (is_operand or sharing[value.storage] > 1):
                base = base.parent
            number = value.storage.base.arguments["number"] if is_operand else roots.setdefault(base, len(roots))
            self._outputs.append(Output(not is_operand, number, value.views() if base is not value else ()))
        return list(roots)

    def _cache_symbols(self, given: list[Operand], outputs: list[Value], solved: list[Size]) -> frozenset[int]:
        """Those that will differ in the next call: the lengths of a cache, and of the tokens that go into one."""
        grown = [node.sizes[append.axis] for node, append in self.computation.appends.items()]
        tokens = [size for each in given if not each.tensor.is_floating_point() for size in each.value.meta.sizes[1:]]
        joins = [value.storage.base for value in outputs if value.storage.base.op == "cat"]
        joined = [node.sizes[node.arguments["dim"]] for node in joins]
        in_tokens, in_joins = (symbols_in(evaluated(size, solved) for size in sizes) for sizes in (tokens, joined))
        return symbols_in(grown) | (in_tokens & in_joins)

    def right_factors(self) -> list[tuple[torch.Tensor, bool]]:
        """The weights that it multiplies matrices by, and whether each lies as [depth, columns]."""
        found = []
        for node in in_order(self.computation.roots):
            factor = node.arguments["mat2"] if node.op in ("mm", "addmm") else None
            is_turned = factor is not None and factor.op == "t"
            weight = factor.arguments["self"] if factor is not None and is_turned else factor
            if weight is not None and weight.op == "input" and weight.arguments["number"] >= self.computation.arguments:
                found.append((self._weights[weight.arguments["number"] - self.computation.arguments], not is_turned))
        return found

    def match(self, args: tuple[Any, ...], kwargs: dict[str, Any], modes: tuple[Any, ...]) -> Match | None:
        if modes != self._modes or (found := self._match(args, kwargs)) is None:
            return None
        tensors, integers, objects = found
        if (values := self._patterns.match(tensors)) is None:
            return None
        for symbol, value in zip(self._symbols, integers, strict=True):
            values[min(symbol.symbols)] = value
        if not self._holds(values):
            return None
        verdict = self._guard.verdict()
        self.is_gone = verdict is Verdict.GONE or (verdict is Verdict.SAME and not self._watched.are_as_traced())
        if self.is_gone or verdict is not Verdict.SAME:
            return None
        operands = [*tensors, *self._weights]
        if modes[0] and any(tensor.requires_grad for tensor in operands):
            return None
        if self._written and _native.overlapping_pairs(tuple(operands), *self._overlap_places):
            return None
        for calls, answer in self._answers:
            if repr(replayed(calls, operands, lambda size: evaluated(size, values))) != answer:
                return None
        return Match(tensors, objects, values)

    def variant_for(self, values: list[int]) -> Variant:
        """A symbol becomes a run-time length once it has had two values."""
        lengths = self._growing
        if values != self._first:
            if self._lengths != self._free:
                self._lengths |= {number for number in self._free if values[number] != self._first[number]}
            lengths = self._lengths
        if lengths not in self._variants:
            with without_collection():
                self._variants[lengths] = self._new_variant(lengths, values)
        return self._variants[lengths]

    def _new_variant(self, lengths: frozenset[int], values: list[int]) -> Variant:
        while lengths not in self._variants:
            try:
                return Variant(self.computation, lengths, values)
            except Unpaddable as refusal:
                # A batch's symbol comes first, and is the least likely to go on changing.
                suspects = refusal.args[0] & lengths or lengths
                lengths -= {min(suspects, key=lambda number: (number in self._growing, number))}
        return self._variants[lengths]

    def run(self, variant: Variant, match: Match) -> Any:
        tensors, objects, values = match
        roots = variant.run(tensors, values, self._watched.constants())
        if self._written:
            operands = [*tensors, *self._weights]
            torch.autograd.graph.increment_version([operands[number] for number in self._written])
        outputs = [
            roots[number] if is_root and not views else self._output(roots, tensors, values, is_root, number, views)
            for is_root, number, views in self._outputs
        ]
        result = self._finish(outputs, objects, values)
        # Whoever still has a cache from before it grew must not see writes to the new one.
        tensors.clear()
        for index in variant.grown:
            if _native.shares_room(roots[index]):
                roots[index].set_(roots[index].clone(memory_format=torch.contiguous_format))
        return result

    def _output(
        self, roots: list[Any], tensors: list[Any], values: list[int], is_root: bool, number: int, views: Sequence[Node]
    ) -> Any:
        result = roots[number] if is_root else [*tensors, *self._weights][number]
        for view in views:
            given = mapped(view.arguments, lambda item: evaluated(item, values) if type(item) is Polynomial else item)
            if view.op == "getitem":
                result = result[given["index"]]
            else:
                result = aten_op(view.op)(**given | {formal_arguments(aten_op(view.op))[0].name: result})
        return result


def _pattern(operand: Operand, is_dense: bool) -> _native.TensorPattern:
    sizes = [~min(size.symbols) if isinstance(size, Polynomial) else size for size in operand.value.meta.sizes]
    return _native.TensorPattern(
        DTYPES[operand.tensor.dtype], sizes, operand.order, is_dense, *segment_place(operand.tensor.device)
    )
