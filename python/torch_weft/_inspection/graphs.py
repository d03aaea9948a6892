"""Checks one run of a compiled graph: first each op by itself, and then the plan that fuses them."""

import contextlib
import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .._compat import OpOverload, graph_module, tree_map_only, without_autocast
from .._compile.lowering import AS_EAGER, REPLAYED, lower
from .._compile.naming import op_name, source_of
from .._compile.program import Program, readable
from .._nodes import (
    aten,
    base_of,
    is_getitem,
    is_mutation,
    is_number,
    is_on_weft,
    is_random,
    is_tensor,
    is_view,
    placeholders,
    results,
    source,
    tensors_in,
    updates_input,
    value_of,
)
from .._snapshot import random_states
from .rounding import Mismatch, Noise, ceilings, mismatch, slacks, tolerance
from .single_ops import Findings, call_on_cpu, flat, is_repeatable, on_cpu


def run_checked(findings: Findings, program: Program, args: list[Any]) -> list[Any]:
    nodes = program.provenance.module.graph.nodes
    # After such a write, what its operand held before cannot be had.
    writes = [node for node in nodes if is_mutation(node) and not updates_input(node)]
    findings.unchecked.update(f"the graph around {op_name(node.target)}" for node in writes)
    if findings.difference or writes:
        return program.run(args)
    with torch.no_grad(), without_autocast():
        return _GraphCheck(findings, program, args).run(args)


def _twin(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and offset."""
    whole = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
    return whole.clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _producer(node: Node) -> Node:
    node = base_of(node)
    return source(node) if is_getitem(node) else node


class _GraphCheck:
    def __init__(self, findings: Findings, program: Program, args: list[Any]) -> None:
        self._findings = findings
        self._program = program
        self._provenance = program.provenance
        self._graph = program.provenance.module.graph
        self._random_states = random_states()
        given = dict(zip(placeholders(self._graph), args, strict=True))
        self._updated = {source(node): node for node in self._graph.nodes if updates_input(node)}
        self._written = {copy: given[node] for node, copy in self._updated.items()}
        self._inputs = {node: _twin(value) if node in self._updated else value for node, value in given.items()}
        # What Weft gives for each node when it has to return them all.
        self._values: dict[Node, Any] = {}

    def run(self, args: list[Any]) -> list[Any]:
        self._run_apart()
        self._judge_ops()
        self._rewind()
        outputs = self._program.run(args)
        if not self._findings.difference:
            pairs = zip(results(self._graph), outputs, strict=True)
            self._judge_fusion({node: value for node, value in pairs if isinstance(node, Node)} | self._written)
        return outputs

    def _rewind(self) -> None:
        for restore in self._random_states:
            restore()

    def _run_returning(self, extra: Sequence[Node]) -> dict[Node, Any]:
        """Runs the graph with further outputs, from the same inputs and the same random state."""
        provenance, graph = self._provenance, Graph()
        copies: dict[Node, Node] = {}
        graph.graph_copy(self._graph, copies)
        graph.output(map_arg((*results(self._graph), *extra), copies.__getitem__))
        wants = [*provenance.wants, *[AS_EAGER] * len(extra)]
        frozen = [copies[node] for node in provenance.frozen]
        program = lower(graph_module(provenance.module, graph), wants, frozen, provenance.is_backward)
        self._rewind()
        outputs = program.run(
            [_twin(value) if node in self._updated else value for node, value in self._inputs.items()]
        )
        return dict(zip(extra, outputs[len(provenance.wants) :], strict=True))

    def _run_apart(self) -> None:
        # A view is taken here, of what its input held before. But a saved tensor lacks the strides that were traced.
        def is_taken_here(node: Node) -> bool:
            return is_view(node) and not (self._provenance.is_backward and node.target is aten.as_strided.default)

        calls = [node for node in self._graph.nodes if node.op == "call_function" and not is_mutation(node)]
        returned = [node for node in calls if (is_tensor(node) or is_number(node)) and not is_taken_here(node)]
        values = self._values = tree_map_only(torch.Tensor, readable, self._inputs) | self._run_returning(returned)
        for node in self._graph.nodes:
            if node in values or node.op == "output":
                continue
            if is_taken_here(node):
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = REPLAYED.get(node.target, node.target)(*args, **kwargs)
            elif node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(self._provenance.module)
            elif is_mutation(node):
                target = values[source(node)]
                values[node] = torch.empty_like(target).copy_(values[node.args[1]])
            elif isinstance(value_of(node), (list, tuple)):
                parts = {user.args[1]: values.get(user) for user in node.users if is_getitem(user)}
                values[node] = [parts.get(index) for index in range(len(value_of(node)))]
            else:
                values[node] = None

    def _judge_ops(self) -> None:
        """Each op gets the operands that Weft gave it, so no error is carried from one to the next."""
        for node in self._graph.nodes:
            if not isinstance(node.target, OpOverload) or is_view(node) or is_mutation(node):
                continue
            got = self._values[node]
            is_fallback = node in self._provenance.obstacles and not is_on_weft(node) and not is_random(node)
            if is_fallback or not tensors_in(got):
                continue
            args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
            if found := self._findings.judge(node.target, args, dict(kwargs), flat(got)):
                return self._report(node, found)

    def _judge_fusion(self, outputs: dict[Node, Any]) -> None:
        slack: dict[Node, Any] = {}

        def first_wrong(values: dict[Node, Any]) -> tuple[Node, Mismatch] | None:
            wants = {node: self._values[node] for node in sorted(filter(is_tensor, values))}
            # A mask or an index that is saved may go either way at a near tie, so it has no ceiling.
            floats = {node: want for node, want in wants.items() if tolerance(want.dtype)}
            most = ceilings(
                floats | {node: self._values[node] for node in outputs if is_tensor(node)}, self._provenance.is_backward
            )
            for node, want in wants.items():
                ceiling = most[node] if node in floats else torch.inf
                if found := mismatch(values[node], [want], tolerance(want.dtype), slack.get(node, 0.0), ceiling):
                    return node, found
            return None

        if first_wrong(outputs) is None:
            return
        slack = slacks(self._run_in_pytorch(None), self._run_in_pytorch)
        wrong = first_wrong(outputs)
        while wrong is not None:
            node, found = _producer(wrong[0]), wrong[1]
            operands = dict.fromkeys(base_of(operand) for operand in node.all_input_nodes if is_tensor(operand))
            wrong = first_wrong(self._run_returning([item for item in operands if item.op == "call_function"]))
            if wrong is None:
                details = f"{found.details}; it agrees when each op's result is kept, so the fault is in this plan"
                self._report(node, dataclasses.replace(found, details=details))

    def _run_in_pytorch(self, noise: Noise | None) -> dict[Node, torch.Tensor]:
        """What PyTorch cannot repeat, such as a random op, keeps the value that Weft gave it."""
        values: dict[Node, Any] = {}
        for node in self._graph.nodes:
            if node.op == "output":
                break
            kept = self._values[node]
            args, kwargs = tree_map_only(torch.Tensor, on_cpu, map_arg((node.args, node.kwargs), values.__getitem__))
            values[node] = kept
            if is_getitem(node) and is_tensor(node) and args[0] is not None:
                values[node] = args[0][args[1]]
            elif is_mutation(node):
                values[node] = args[1].expand_as(args[0])
            elif isinstance(node.target, OpOverload) and tensors_in(kept) and is_repeatable(node.target, args, kwargs):
                with noise or contextlib.nullcontext(), contextlib.suppress(RuntimeError):
                    values[node] = call_on_cpu(node.target, args, kwargs, flat(kept))
        return {node: value for node, value in values.items() if isinstance(value, torch.Tensor)}

    def _report(self, node: Node, found: Mismatch) -> None:
        operands = map_arg([*node.args, *node.kwargs.values()], self._values.__getitem__)
        op = op_name(node.target)
        self._findings.report(op, source_of(node), self._provenance.is_backward, operands, self._values[node], found)
