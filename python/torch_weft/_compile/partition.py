"""Splits AOTAutograd's joint graph into a forward and a backward graph."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from .._compat import default_partition, graph_module, memory_of, written_afterwards
from .._native import Trait
from .._nodes import (
    SYMBOLIC,
    arguments,
    aten,
    base_of,
    has_effect,
    is_bookkeeping,
    is_getitem,
    is_mutation,
    is_number,
    is_random,
    is_tangent,
    is_tensor,
    is_view,
    placeholders,
    results,
    source,
    value_of,
)
from .._ops import has_trait
from .importer import obstacle
from .rematerialisation import choose_saved

_FORWARD_TAGS = ("is_forward", "must_be_in_forward")
_BACKWARD_TAGS = ("is_backward", "must_be_in_backward")


def partition(joint: GraphModule, num_fwd_outputs: int) -> tuple[GraphModule, GraphModule] | None:
    """None if the graph has what only PyTorch's partitioner knows of: opaque objects, or writes in the backward."""
    graph = joint.graph
    outputs = results(graph)
    visible, gradients = outputs[:num_fwd_outputs], outputs[num_fwd_outputs:]
    inputs = placeholders(graph)
    if not all(is_tensor(node) or is_number(node) for node in inputs):
        return None
    backward = _backward_nodes(graph, visible)
    if any(map(is_mutation, backward)):
        return None
    _drop_running_statistics(backward)
    # A draw moves the generator, whoever reads it.
    effects = [node for node in graph.nodes if has_effect(node) or is_random(node)]
    backward_effects = [node for node in effects if node in backward]
    backward &= _ancestors([*gradients, *backward_effects])
    read = {item for node in backward for item in node.all_input_nodes}.union(_nodes_in(gradients)) - backward
    if not all(is_tensor(node) or is_number(node) or node.op == "get_attr" for node in read):
        return None

    primals = [node for node in inputs if not is_tangent(node)]
    written = {base_of(source(node)) for node in effects if is_mutation(node) and isinstance(node.args[0], Node)}
    written |= _written_afterwards(graph)
    recipes = _batch_norm_recipes(graph)
    exposed = {*primals, *map(base_of, _nodes_in(visible))}
    saved, copied = choose_saved(graph, filter(is_tensor, read), recipes, exposed)

    # The backward graph is built first, since only what it reads has to be saved.
    builder = _Builder(recipes, lambda node: node not in backward and (node in saved or is_number(node)))
    for node in filter(is_tangent, inputs):
        builder.add_input(node)
    backward_graph = builder.finish(sorted(backward), gradients)
    for node in primals:  # for the strides that are written in terms of them
        if isinstance(value_of(node), torch.SymInt):
            builder.add_input(node)
    kept = sorted(node for node in builder.inputs if not is_tangent(node))
    numbers = [node for node in kept if not is_tensor(node)]
    tensors = sorted(filter(is_tensor, kept), key=lambda node: bool(node.meta.get("saved_tensor_with_no_vc_check")))
    builder.order_inputs([*numbers, *tensors, *filter(is_tangent, inputs)])

    builder = _Builder({}, lambda node: False)
    for node in primals:
        builder.add_input(node)
    builder.order_inputs(primals)
    for node in sorted((written | copied).intersection(tensors)):
        builder.keep_old_value(node)
    forward_outputs = [*visible, *(builder.old_values.get(node, node) for node in tensors), *numbers]
    forward = _ancestors([*visible, *kept, *(node for node in effects if node not in backward)])
    forward_graph = builder.finish(sorted(forward), forward_outputs)
    return graph_module(joint, forward_graph), graph_module(joint, backward_graph)


def partition_in_pytorch(joint: GraphModule, examples: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
    """With each draw made once, in the pass that makes it in eager mode."""
    draws = [node for node in joint.graph.nodes if is_random(node)]
    for node in draws:
        if _draws_in_backward(node):
            node.meta["partitioner_tag"] = "must_be_in_backward"
        elif "recompute" in node.meta:
            for saved in list(node.users) if isinstance(value_of(node), tuple) else [node]:
                saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    forward, backward = default_partition(joint, examples, **settings)
    # It keeps each draw in both halves, if both have its operands.
    drawn = {node.name for node in forward.graph.nodes if is_random(node)}
    for node in reversed(backward.graph.nodes):
        is_needed = node.users or has_effect(node) or (is_random(node) and node.name not in drawn)
        if node.op == "call_function" and not is_needed:
            backward.graph.erase_node(node)
    backward.recompile()
    return forward, backward


def _written_afterwards(graph: Graph) -> set[Node]:
    """The inputs whose version AOTAutograd moves once the forward graph has run, as it writes to their memory."""
    origins = written_afterwards(graph)
    inputs = [node for node in placeholders(graph) if is_tensor(node) and value_of(node).layout == torch.strided]
    memories = {memory_of(value_of(node)) for node in inputs if node.meta.get("desc") in origins}
    return {node for node in inputs if memory_of(value_of(node)) in memories}


def _draws_in_backward(node: Node) -> bool:
    """The nodes of a custom function's backward have no tag."""
    is_tagged = "partitioner_tag" in next(iter(node.graph.nodes)).meta
    return is_random(node) and is_tagged and node.meta.get("partitioner_tag") not in _FORWARD_TAGS


def _nodes_in(values: Iterable[Any]) -> list[Node]:
    return [value for value in values if isinstance(value, Node)]


def _ancestors(values: Iterable[Any]) -> set[Node]:
    pending = _nodes_in(values)
    found = set(pending)
    while pending:
        new = [node for node in pending.pop().all_input_nodes if node not in found]
        found.update(new)
        pending += new
    return found


def _backward_nodes(graph: Graph, visible: list[Any]) -> set[Node]:
    forward = _ancestors(visible)
    backward: set[Node] = set()
    for node in graph.nodes:
        if node in forward or node.op in ("output", "get_attr"):
            continue
        # A view or a size of a forward value is as good as a forward value, whichever pass took it.
        is_neutral = is_view(node) or is_bookkeeping(node) or (is_number(node) and obstacle(node) is None)
        is_tagged = node.meta.get("partitioner_tag") in _BACKWARD_TAGS and not is_neutral
        if is_tangent(node) or is_tagged or _draws_in_backward(node) or not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
    return backward


def _drop_running_statistics(backward: Iterable[Node]) -> None:
    """A batch norm's gradient takes them, but does not read them when training."""
    for node in backward:
        if node.target is aten.native_batch_norm_backward.default and arguments(node)["train"]:
            node.update_arg(3, None)
            node.update_arg(4, None)


def _batch_norm_recipes(graph: Graph) -> dict[Node, Node]:
    """For each training batch norm's result, an element-wise op that gives it again from the saved statistics."""
    recipes = {}
    for norm in [node for node in graph.nodes if has_trait(node.target, Trait.GIVES_STATISTICS)]:
        named, parts = arguments(norm), {user.args[1]: user for user in norm.users if is_getitem(user)}
        is_exact = value_of(source(norm)).dtype in (torch.float32, torch.float64)
        if not (named.get("training") and is_exact and {0, 1, 2} <= parts.keys()):
            continue
        args = (named["input"], named["weight"], named["bias"], parts[1], parts[2], named["eps"])
        with graph.inserting_after(max(parts.values())):
            recipe = graph.call_function(aten.batch_norm_elemt.default, args)
        recipe.meta["val"] = value_of(parts[0])
        recipe.meta.update((key, norm.meta[key]) for key in ("stack_trace", "nn_module_stack") if key in norm.meta)
        if obstacle(norm) is None and obstacle(recipe) is None:
            recipes[parts[0]] = recipe
    return recipes


class _Builder:
    """Copies nodes into a new graph. An operand that is missing is an input, or is computed just before its use."""

    def __init__(self, recipes: Mapping[Node, Node], is_input: Callable[[Node], bool]) -> None:
        self.inputs: list[Node] = []
        self.old_values: dict[Node, Node] = {}
        self._graph = Graph()
        self._recipes = recipes
        self._is_input = is_input
        self._copies: dict[Node, Any] = {}

    def add_input(self, node: Node) -> None:
        if node not in self._copies:
            self._copies[node] = self._graph.placeholder(node.name)
            self._copies[node].meta = node.meta.copy()
            self.inputs.append(node)

    def order_inputs(self, order: Collection[Node]) -> None:
        for node in reversed(list(order)):
            first = next(iter(self._graph.nodes))
            if first is not self._copies[node]:
                first.prepend(self._copies[node])

    def keep_old_value(self, primal: Node) -> None:
        """For a saved input that may be written to before the backward pass."""
        clone = self._graph.call_function(aten.clone.default, (self._copies[primal],))
        with value_of(primal).fake_mode:
            clone.meta["val"] = value_of(primal).clone()
        self.old_values[primal] = self._copies[clone] = clone

    def finish(self, nodes: Iterable[Node], outputs: list[Any]) -> Graph:
        for node in (*nodes, *_nodes_in(outputs)):
            self._copy(node)
        self._graph.output(map_arg(tuple(outputs), self._copies.__getitem__))
        return self._graph

    def _copy(self, wanted: Node) -> None:
        pending = [wanted]
        while pending:
            node = pending[-1]
            recipe = self._recipes.get(node, node)
            if node in self._copies:
                pending.pop()
            elif self._is_input(node):
                if is_tensor(node) or isinstance(value_of(node), SYMBOLIC):
                    self.add_input(node)
                else:
                    self._copies[node] = value_of(node)
            elif missing := [operand for operand in recipe.all_input_nodes if operand not in self._copies]:
                pending += reversed(missing)
            else:
                assert node.op != "placeholder", f"{node} is read by the backward pass, but was not saved"
                self._copies[node] = self._graph.node_copy(recipe, self._copies.__getitem__)
