"""Turns one of AOTAutograd's graphs into a Program: engine graphs, with Python steps where the engine cannot serve.

The engine returns only fresh dense tensors. So a view that Python needs, for a fall-back op or as an output that has
to alias something, is replayed on its base, and the base is given the strides that it was traced with.
"""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from .._compat import HigherOrderOperator, OpOverload
from .._nodes import (
    PARTIAL_WRITE,
    aten,
    base_of,
    by_name,
    devices_of,
    is_absent,
    is_bookkeeping,
    is_eager_by_design,
    is_mutation,
    is_on_weft,
    is_tangent,
    is_tensor,
    is_token,
    placeholders,
    results,
    size_inputs,
    source,
    tensors_in,
    value_of,
)
from .._ops import name_of
from .counting import counted, mask_ranks, may_count
from .draws import is_dropout_or_draw, separate_draws
from .importer import Importer, is_lazy, operand_obstacle
from .partial_writes import has_partial_writes, write_in_place
from .program import EngineStep, Program, Provenance, PythonStep, Slot, Step, announce, is_cpu_engine
from .schedule import Schedule
from .single_op import run_op
from .strides import Restride, axis_order, is_dense, static_strides


@dataclasses.dataclass(frozen=True)
class Want:
    """How a tensor leaves the engine. By default it is on the engine's heap, in a layout of the planner's choosing."""

    order: tuple[int, ...] | None = None
    # An ordinary PyTorch tensor, with eager's strides and aliases.
    as_eager: bool = False


AS_EAGER = Want(as_eager=True)

# A tangent's real strides may not allow the view that was traced.
REPLAYED: dict[Any, Callable[..., Any]] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: lambda tensor, sizes: aten._unsafe_view.default(tensor.reshape(sizes), sizes),
    # A saved conjugate may have been made real.
    aten.view_as_real.default: lambda tensor: torch.view_as_real(tensor.resolve_conj()),
}
# These views are wrong or impossible on other strides than those that were traced.
_NEED_STRIDES = (aten.as_strided.default, aten.view_as_complex.default)
_CHECKS = (aten._assert_async.default, aten._assert_async.msg, aten._linalg_check_errors.default)


def lower(
    module: GraphModule,
    wants: Sequence[Want],
    frozen: Collection[Node] = (),
    is_backward: bool = False,
    ending: Any = None,
) -> Program:
    """`wants` has an entry for each output. `frozen` are the inputs that are promised not to change."""
    for node in module.graph.find_nodes(op="get_attr"):
        node.meta.setdefault("val", operator.attrgetter(node.target)(module))
    graph, copies = _rewritten(module.graph, wants, is_backward)
    schedule = Schedule(graph)
    while True:
        traced = {node: schedule.obstacles[copy] for node, copy in copies.items() if copy in schedule.obstacles}
        provenance = Provenance(module, wants, frozen, is_backward, schedule.obstacles | traced, ending)
        lowering = _Lowering(module, graph, schedule, [copies.get(node, node) for node in frozen], is_backward)
        try:
            return lowering.program(provenance)
        except _Rejected as rejected:
            schedule.reject(*rejected.args)


def _rewritten(traced: Graph, wants: Sequence[Want], is_backward: bool) -> tuple[Graph, dict[Node, Node]]:
    """The graph that runs, and each traced node's copy in it. The traced graph stays as it is, for check."""
    if not any(map(is_dropout_or_draw, traced.nodes)) and not has_partial_writes(traced, is_backward):
        return traced, {}
    graph = Graph()
    copies: dict[Node, Node] = {}
    graph.graph_copy(traced, copies)
    graph.output(map_arg(tuple(results(traced)), copies.__getitem__))
    separate_draws(graph)
    saved = [node for node, want in zip(results(graph), wants, strict=True) if not want.as_eager]
    write_in_place(graph, is_backward, saved)
    return graph, copies


class _Rejected(Exception):
    """Holds a node that the engine turned down, and the reason."""


def _called(node: Node) -> Any:
    """The user's op, inside any wrapper that tracing has put around it."""
    wrapped = (
        item for item in node.args if isinstance(node.target, HigherOrderOperator) and isinstance(item, OpOverload)
    )
    return next(wrapped, node.target)


def _counts_in_engine(node: Node) -> bool:
    if not may_count(node) or any(device.type != "cpu" for device in devices_of(node)):
        return False
    assert isinstance(node.target, OpOverload)
    return operand_obstacle(node, name_of(node.target)) is None


def _count_and_run(op: OpOverload, masks: dict[int, int], orders: Any, *args: Any, **kwargs: Any) -> Any:
    given = list(by_name(op, args, kwargs).values())
    try:
        return run_op(*counted(name_of(op), given, masks, run_op, torch.Tensor.item), orders)
    except NotImplementedError as refusal:
        announce([(str(op), str(refusal))])
    return op(*args, **kwargs)


def _function_of(node: Node) -> Any:
    if is_eager_by_design(node) or not _counts_in_engine(node):
        return node.target
    orders = [tuple(axis_order(tensor)) for tensor in tensors_in(value_of(node))]
    assert isinstance(node.target, OpOverload)
    return functools.partial(_count_and_run, node.target, mask_ranks(node), orders[0] if is_tensor(node) else orders)


def _is_fallback(node: Node) -> bool:
    """False for bookkeeping, such as arithmetic on sizes and checks of it."""
    if is_eager_by_design(node) or _called(node) in _CHECKS or _counts_in_engine(node):
        return False
    if is_on_weft(node):
        return False  # PyTorch hands it to the device, which runs it or counts it
    operands = [value_of(operand) for operand in node.all_input_nodes]
    return not is_bookkeeping(node) and bool(tensors_in([value_of(node), operands]))


class _Lowering:
    def __init__(
        self, module: GraphModule, graph: Graph, schedule: Schedule, frozen: Collection[Node], is_backward: bool
    ) -> None:
        self._graph = graph
        self._schedule = schedule
        self._is_backward = is_backward
        self._inputs = placeholders(graph)
        self._slots = {node: Slot(index) for index, node in enumerate(self._inputs)}
        self._initial: list[Any] = []
        self._steps: list[Step] = []
        self._exports: dict[Node, Want] = {}
        self._in_python: dict[tuple[Node, bool], Slot] = {}
        self._symbols = size_inputs(graph)
        for node in graph.find_nodes(op="get_attr"):
            self._slots[node] = self._new_slot(operator.attrgetter(node.target)(module))

        mutations = [node for node in graph.nodes if is_mutation(node) and node.all_input_nodes]
        self._written = {base_of(node.all_input_nodes[0]) for node in mutations}
        self._frozen = set(frozen) - self._written
        # After `x.add_(1)` the graph's new value of x is x itself, as far as aliases go.
        self._new_values: dict[Any, Node] = {}
        for node in mutations:
            if node.target is aten.copy_.default and not node.meta.get(PARTIAL_WRITE):
                self._new_values[node] = self._new_values[node.args[1]] = source(node)

    def program(self, provenance: Provenance) -> Program:
        """Python's steps are laid out first, since they decide what each engine graph has to return."""
        schedule = self._schedule
        positions: dict[int, int] = {}
        for stage, nodes in schedule.stages.items():
            if stage % 2:
                positions[stage] = len(self._steps)
                continue
            for node in nodes:
                operand_slot = functools.partial(self._value, exact=not node.meta.get(PARTIAL_WRITE))
                self._slots[node] = self._call(node, _function_of(node), operand_slot)
        outputs = self._outputs(results(self._graph), provenance.wants)

        # From the last, since each one asks the earlier ones for its inputs.
        for stage, position in reversed(positions.items()):
            self._steps.insert(position, self._engine_step(stage))
        fallbacks = [(str(_called(node)), reason) for node, reason in schedule.obstacles.items() if _is_fallback(node)]
        return Program(self._initial, self._steps, [slot.index for slot in outputs], fallbacks, provenance)

    def _new_slot(self, value: Any = None) -> Slot:
        self._initial.append(value)
        return Slot(len(self._inputs) + len(self._initial) - 1)

    def _add_step(self, node: Node, function: Callable[..., Any], args: Any, kwargs: Any) -> Slot:
        result = self._new_slot()
        self._steps.append(PythonStep(node, function, args, kwargs, result))
        return result

    def _call(self, node: Node, function: Any, operand_slot: Callable[[Node], Any]) -> Slot:
        return self._add_step(node, function, map_arg(node.args, operand_slot), map_arg(node.kwargs, operand_slot))

    def _export(self, node: Node, want: Want) -> Slot:
        if node not in self._exports:
            self._slots[node] = self._new_slot()
        if node not in self._exports or want.as_eager:
            self._exports[node] = want
        return self._slots[node]

    def _value(self, node: Node, exact: bool) -> Slot:
        """The slot where Python finds a node's value: with the traced strides if `exact`, else in any layout."""
        # From the base upwards, since a chain of views may be longer than Python's stack.
        chain = [(node, exact or node.target in _NEED_STRIDES)]
        while chain[-1] not in self._in_python and chain[-1][0] in self._schedule.views:
            below = source(chain[-1][0])
            chain.append((below, chain[-1][1] or below.target in _NEED_STRIDES))
        for link in reversed(chain):
            if link not in self._in_python:
                self._in_python[link] = self._fetch(*link)
        return self._in_python[chain[0]]

    def _fetch(self, node: Node, exact: bool) -> Slot:
        if is_absent(node):
            return self._new_slot()
        if node in self._schedule.views:
            return self._replay(node, lambda operand: self._value(operand, exact))
        if node in self._schedule.native and is_mutation(node):
            return self._slots[source(node)]
        traced = value_of(node)
        if node in self._schedule.native:
            slot = self._export(node, AS_EAGER if is_tensor(node) else Want())
            may_differ = is_tensor(node) and not (is_dense(traced) and str(traced.storage_offset()) == "0")
        else:
            slot = self._slots[node]
            may_differ = self._is_backward and node.op == "placeholder" and is_tensor(node) and not is_token(node)
        if not (exact and may_differ and traced.layout == torch.strided):
            return slot
        restride = Restride(traced, self._symbols)
        return self._add_step(
            node, restride, (slot, *(self._slots[self._symbols[name]] for name in restride.symbols)), {}
        )

    def _replay(self, view: Node, operand_slot: Callable[[Node], Slot]) -> Slot:
        return self._call(view, REPLAYED.get(view.target, view.target), operand_slot)

    def _alias(self, node: Node) -> Slot:
        """A view of an input that the graph has written to."""
        views = []
        while node not in self._new_values:
            views.append(node)
            node = source(node)
        slots = {node: self._slots[self._new_values[node]]}
        for view in reversed(views):
            slots[view] = self._replay(view, lambda item: slots.get(item) or self._value(item, True))
            node = view
        return slots[node]

    def _base(self, node: Node) -> Node:
        while node in self._schedule.views:
            node = source(node)
        return node

    def _outputs(self, outputs: list[Any], wants: Sequence[Want]) -> list[Slot]:
        pairs = list(zip(outputs, wants, strict=True))
        stage_of = self._schedule.stage_of
        sharing = collections.Counter(self._base(node) for node in {node for node in outputs if isinstance(node, Node)})
        exposed = {self._base(node) for node, want in pairs if isinstance(node, Node) and want.as_eager}

        def place(node: Any, want: Want) -> Slot:
            if not isinstance(node, Node):
                return self._new_slot(node)
            if want.as_eager and base_of(node, stop=self._new_values) in self._new_values:
                return self._alias(node)
            base = self._base(node)
            is_final = base in self._schedule.native and base not in self._written
            if not is_final or stage_of[base] != stage_of[node] or not is_tensor(node):
                return self._value(node, exact=want.as_eager)
            if base not in exposed:
                return self._export(node, want)
            is_alone = sharing[base] == 1 and base not in self._exports
            return self._export(node, AS_EAGER) if is_alone and is_dense(value_of(node)) else self._value(node, True)

        return [place(node, want) for node, want in pairs]

    def _engine_step(self, stage: int) -> EngineStep:
        schedule = self._schedule
        nodes = schedule.stages[stage]
        importer = Importer({*nodes, *schedule.views}, self._frozen.__contains__)
        for node in nodes:
            importer.ref(node)

        exports = [node for node in self._exports if schedule.stage_of[node] == stage]
        traced_strides = {}
        for index, node in enumerate(exports):
            want = self._exports[node]
            order = axis_order(value_of(node)) if want.as_eager else want.order
            # A gradient may go on to other streams, and PyTorch follows only tensors of its own making there.
            is_pytorchs = want.as_eager or (order is not None and schedule.device_of[stage].type == "cuda")
            importer.graph.add_output(importer.ref(node), order, caller_allocates=is_pytorchs)
            if want.as_eager and is_dense(value_of(node)) and (strides := static_strides(value_of(node))) is not None:
                traced_strides[index] = strides
        mutations = [node for node in nodes if is_mutation(node)]
        for node in mutations:
            importer.overwrite(node)
        if rejected := importer.probe(is_cpu_engine(schedule.device_of[stage])):
            raise _Rejected(*rejected)

        def slots(values: Iterable[Node]) -> list[int]:
            return [self._engine_input(node).index for node in values]

        return EngineStep(
            importer.graph,
            device=schedule.device_of[stage],
            reads=slots(importer.inputs),
            writes=slots([*exports, *mutations]),
            frozen=slots(importer.frozen),
            unguarded=slots(
                node for node in filter(is_tensor, importer.inputs) if is_tangent(node) or is_lazy(value_of(node))
            ),
            traced_strides=traced_strides,
            origins=importer.origins,
        )

    def _engine_input(self, node: Node) -> Slot:
        if node not in self._schedule.native:
            return self._slots[node]
        return self._slots[source(node)] if is_mutation(node) else self._export(node, Want())
