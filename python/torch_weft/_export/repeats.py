"""Tells whether a second call of a model, traced into the same graph as the first, does the same work."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .._native import Trait
from .._nodes import SYMBOLIC, is_random, value_of
from .._ops import has_trait
from .signature import digest


class ValueNumbers:
    """Gives equal numbers to nodes that compute the same from their own call's inputs."""

    def __init__(self, module: GraphModule) -> None:
        self._module = module
        self._by_key: dict[Hashable, int] = {}

    def of_call(self, start: Node | None, inputs: Sequence[Node], outputs: Sequence[Node]) -> list[int]:
        """The call's nodes follow `start`. An earlier call's inputs and random draws are equal to none of its own."""
        numbers: dict[Node, int] = {}
        has_started = start is None
        for node in self._module.graph.nodes:
            has_started |= node is start
            key: Hashable = self._key(node, numbers)
            if node in inputs:
                key = ("input", inputs.index(node))
            elif is_random(node) and not has_started:
                key = node
            numbers[node] = self._by_key.setdefault(key, len(self._by_key))
        return [numbers[node] for node in outputs]

    def _key(self, node: Node, numbers: dict[Node, int]) -> Hashable:
        if node.op == "get_attr":
            value = operator.attrgetter(str(node.target))(self._module)
            return (value.dtype, value.shape, digest(value)) if type(value) is torch.Tensor else id(value)
        if node.op != "call_function":
            return node
        if isinstance(value_of(node), SYMBOLIC):
            return value_of(node).node.expr  # type: ignore[no-any-return]
        args: list[Any] = list(node.args)
        if has_trait(node.target, Trait.READS_ONLY_TYPE):
            example = value_of(args[0])
            args[0] = (example.dtype, str(example.shape))
        return node.target, repr(map_arg((args, node.kwargs), lambda operand: f"%{numbers[operand]}"))
