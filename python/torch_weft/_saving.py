"""Chooses what the forward pass saves, and what the backward pass computes again.

The engine fuses an element-wise chain into the step that reads it, so a chain that starts from one saved tensor costs
no more to compute again than its result would cost to load, and its result then takes no memory.
"""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from ._importer import obstacle
from ._nodes import (
    aten,
    base_of,
    devices_of,
    has_effect,
    hints,
    is_getitem,
    is_random,
    is_tensor,
    is_view,
    source,
    value_of,
)

# Each step of a longer chain would repeat too much of it.
_LONGEST_CHAIN = 16
# A tensor is small beside one with this many times its elements, as statistics and biases are.
_SMALL_RATIO = 4
_CHEAP = {
    aten._native_batch_norm_legit_no_training,
    aten._to_copy,
    aten.arange,
    aten.batch_norm_elemt,
    aten.clone,
    aten.full,
    aten.gelu,
    aten.hardsigmoid,
    aten.hardswish,
    aten.hardtanh,
    aten.leaky_relu,
    aten.lift_fresh_copy,
    aten.ones,
    aten.scalar_tensor,
    aten.zeros,
    torch.ops.prims.convert_element_type,
}
_RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def _elements(node: Node) -> int:
    return math.prod(hints(value_of(node).shape))


def _bytes(node: Node) -> int:
    return _elements(node) * int(value_of(node).element_size())


def _can_repeat(node: Node) -> bool:
    if is_getitem(node):
        return _can_repeat(source(node))
    return (
        isinstance(node.target, OpOverload)
        and node.meta.get("recompute") != CheckpointPolicy.MUST_SAVE
        and not is_random(node)
        and not has_effect(node)
        and obstacle(node) is None
    )


def _is_cheap(node: Node) -> bool:
    if is_getitem(node):
        return _is_cheap(source(node))
    if not isinstance(node.target, OpOverload):
        return False
    is_light = is_view(node) or torch.Tag.pointwise in node.target.tags or node.target.overloadpacket in _CHEAP
    is_transfer = node.target is aten._to_copy.default and len(set(devices_of(node))) > 1
    return is_light and not is_transfer and _can_repeat(node)


def _is_checkpointed(node: Node) -> bool:
    """Inside a region of torch.utils.checkpoint, and not the input of a later one."""
    if is_getitem(node) and not _is_checkpointed(source(node)):
        return False
    region = node.meta.get("ac_graph_id", 0)
    feeds_later_region = any(
        user.meta.get("ac_graph_id", region) > region and "recompute" in user.meta for user in node.users
    )
    return node.meta.get("recompute") in _RECOMPUTE and not feeds_later_region and _can_repeat(node)


@dataclasses.dataclass
class _Chain:
    starts: set[Node]
    length: int


class Saver:
    """`recipes` gives another way to compute some nodes. `exposed` are the tensors that the user holds."""

    def __init__(self, recipes: Mapping[Node, Node], exposed: Collection[Node]) -> None:
        # Small inputs that eager does not save. The user may write to them before the backward pass, so it gets copies.
        self.copied: set[Node] = set()
        self._recipes = recipes
        self._exposed = exposed
        self._saved: set[Node] = set()
        self._cheap: dict[Node, bool] = {}

    def choose(self, read_by_backward: Iterable[Node]) -> set[Node]:
        """The tensors to save. The backward pass computes all else from these and from numbers."""
        needed = sorted(self._resolve(read_by_backward))
        self._saved = {node for node in needed if not self._is_cheap(node) or base_of(node) in self._exposed}
        candidates = [node for node in needed if node not in self._saved]
        for index, node in enumerate(candidates):
            starts = self._starts_if_cheaper(node, candidates[index + 1 : index + 1 + _LONGEST_CHAIN])
            self.copied.update(start for start in (starts or set()) - self._saved if start in self._exposed)
            self._saved |= {node} if starts is None else starts
        return self._saved

    def _resolve(self, nodes: Iterable[Node]) -> set[Node]:
        """Replaces views by their bases, and checkpointed values by their regions' inputs."""
        needed, seen, pending = set(), set(), list(nodes)
        while pending:
            node = pending.pop()
            if node in seen or node.op == "get_attr":
                continue
            seen.add(node)
            # A view of an output is saved as eager saves it, so that writes to it are noticed.
            base = base_of(node)
            looks_through = (
                is_view(node) and self._is_cheap(node) and (base.op == "placeholder" or base not in self._exposed)
            )
            if looks_through or (_is_checkpointed(node) and base not in self._exposed):
                pending += self._operands(node)
            else:
                needed.add(node)
        return needed

    def _operands(self, node: Node) -> list[Node]:
        operands = self._recipes.get(node, node).all_input_nodes
        return [item for item in operands if is_tensor(item) or isinstance(value_of(item), (list, tuple))]

    def _is_cheap(self, node: Node) -> bool:
        if node not in self._cheap:
            self._cheap[node] = _is_cheap(self._recipes.get(node, node))
        return self._cheap[node]

    def _chain(self, end: Node, stop: Node | None = None) -> _Chain:
        chain, seen, pending = _Chain(set(), 0), {end}, [end]
        while pending and chain.length <= _LONGEST_CHAIN:
            node = pending.pop()
            if node in self._saved or node is stop or not self._is_cheap(node):
                chain.starts.update([] if node.op == "get_attr" else [node])
                continue
            chain.length += not is_view(node)
            operands = [operand for operand in self._operands(node) if operand not in seen]
            seen.update(operands)
            pending += operands
        return chain

    def _starts_if_cheaper(self, node: Node, following: list[Node]) -> set[Node] | None:
        """What `node` is computed again from, or None if saving it is better."""
        chain = self._chain(node)
        large = [start for start in chain.starts if _elements(start) * _SMALL_RATIO > _elements(node)]
        if chain.length > _LONGEST_CHAIN or len(large) > 1:
            return None
        extra = chain.starts - self._saved
        held = [start for start in extra if base_of(start) in self._exposed]
        if any(start in large or start.op != "placeholder" for start in held):
            return None
        for start in set(large).intersection(extra):
            is_shared = any(start in self._chain(other, stop=node).starts for other in following)
            wins_ties = is_shared or node.target is aten.clone.default
            if _bytes(start) > _bytes(node) or (_bytes(start) == _bytes(node) and not wins_ties):
                return None
        return chain.starts
