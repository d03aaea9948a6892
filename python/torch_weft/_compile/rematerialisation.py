"""Describes AOTAutograd's joint graph to the engine, whose rule chooses what is saved and what is computed again."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from .. import _native
from .._compat import OpOverload
from .._native import Activation, Holder
from .._nodes import (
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
from .importer import Importer, obstacle

_RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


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


def _element_cost(node: Node) -> int | None:
    op = source(node) if is_getitem(node) else node
    is_transfer = op.target is aten._to_copy.default and len(set(devices_of(op))) > 1
    if is_transfer or not _can_repeat(op):
        return None
    return 0 if is_view(op) else Importer({node, op}, lambda _: False).element_cost(node)


def _is_checkpointed(node: Node) -> bool:
    """Inside a region of torch.utils.checkpoint, and not the input of a later one."""
    if is_getitem(node) and not _is_checkpointed(source(node)):
        return False
    region = node.meta.get("ac_graph_id", 0)
    feeds_later_region = any(
        user.meta.get("ac_graph_id", region) > region and "recompute" in user.meta for user in node.users
    )
    return node.meta.get("recompute") in _RECOMPUTE and not feeds_later_region and _can_repeat(node)


def choose_saved(
    graph: Graph, read_by_backward: Iterable[Node], recipes: Mapping[Node, Node], exposed: Collection[Node]
) -> tuple[set[Node], set[Node]]:
    """The tensors to save, and those of them that need a copy: inputs that eager does not save, and so may change.

    `recipes` gives another way to compute some nodes. `exposed` are the tensors that the user holds.
    """
    nodes = list(graph.nodes)
    numbers = {node: number for number, node in enumerate(nodes)}

    def describe(may_fuse: bool, number: int) -> Activation:
        node = nodes[number]
        if node.op == "get_attr":
            return Activation([], 0, 0, 0, Holder.NOBODY, True)
        recipe, base = recipes.get(node, node), base_of(node)
        operands = (source(recipe) if is_getitem(recipe) else recipe).all_input_nodes
        holder = Holder.NOBODY if base not in exposed else Holder.INPUT if node.op == "placeholder" else Holder.OUTPUT
        # A view of an output is saved as eager saves it, so that writes to it are noticed.
        is_plain_view = is_view(node) and _can_repeat(node) and (base.op == "placeholder" or base not in exposed)
        elements = math.prod(hints(value_of(node).shape))
        return Activation(
            [numbers[operand] for operand in operands if is_tensor(operand)],
            _element_cost(recipe) if may_fuse else None,
            elements,
            elements * value_of(node).element_size(),
            holder,
            is_plain_view or (_is_checkpointed(node) and base not in exposed),
        )

    needed = [numbers[node] for node in read_by_backward]
    saved, as_eager = (_native.choose_saved(functools.partial(describe, fuses), needed) for fuses in (True, False))
    return {nodes[number] for number in saved}, {nodes[n] for n in saved - as_eager if nodes[n] in exposed}
