"""What the back end does differently for PyTorch's own CUDA tensors."""

from collections.abc import Iterator

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._compat import OpOverload
from .._nodes import arguments, aten, base_of, is_getitem, is_view, source, value_of
from .importer import runs_on

_FLASH = aten._scaled_dot_product_flash_attention.default
_BACKWARD_OF = {
    _FLASH: aten._scaled_dot_product_flash_attention_backward.default,
    aten._scaled_dot_product_efficient_attention.default: aten._scaled_dot_product_efficient_attention_backward.default,
    aten._scaled_dot_product_cudnn_attention.default: aten._scaled_dot_product_cudnn_attention_backward.default,
}


def unify_attention(graph: Graph) -> None:
    """Turns CUDA's three attention ops into the engine's one, which has the CPU's name.

    Each lays its log-sum-exp out in its own way, so an op is changed together with its gradients or not at all.
    """
    for target in _BACKWARD_OF:
        for forward in graph.find_nodes(op="call_function", target=target):
            extras = [user for user in forward.users if not (is_getitem(user) and user.args[1] == 0)]
            reached = sorted({node for extra in extras for node in _through_views(extra)})
            gradients = [node for node in reached if not _only_passes_on(node)]
            if _is_plain(forward) and all(_is_plain_gradient(node, forward) for node in gradients):
                _rewrite(forward, gradients, [node for node in reached if _only_passes_on(node)])


def _only_passes_on(node: Node) -> bool:
    return is_getitem(node) or is_view(node)


def _through_views(node: Node) -> Iterator[Node]:
    yield node
    if _only_passes_on(node):
        for user in node.users:
            yield from _through_views(user)


def _is_plain(forward: Node) -> bool:
    named = arguments(forward)
    query, key = value_of(named["query"]), value_of(named["key"])
    # Flash attention's causal mask ends at the last key, where the others' starts at the first.
    is_shifted = forward.target is _FLASH and named["is_causal"]
    return (
        runs_on(query.device)
        and not query.is_nested
        and query.dim() == 4
        and named["dropout_p"] == 0
        and (not is_shifted or statically_known_true(query.shape[2] == key.shape[2]))
    )


def _is_plain_gradient(node: Node, forward: Node) -> bool:
    if node.target is not _BACKWARD_OF[forward.target]:  # type: ignore[index]
        return False
    named = arguments(node)
    log_sums = base_of(named["logsumexp"])
    wants_mask_gradient = "grad_input_mask" in named and named["grad_input_mask"][3]
    return is_getitem(log_sums) and source(log_sums) is forward and not wants_mask_gradient


def _replace(node: Node, target: OpOverload, *tensors: Node) -> None:
    named = arguments(node)
    options = {"attn_mask": named.get("attn_bias"), "scale": named["scale"]}
    with node.graph.inserting_before(node):
        new = node.graph.call_function(target, (*tensors, 0.0, named["is_causal"]), options)
    new.meta = node.meta
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)


def _rewrite(forward: Node, gradients: list[Node], extras: list[Node]) -> None:
    output = value_of(forward)[0]
    with output.fake_mode:
        log_sums = output.new_empty(output.shape[:3], dtype=torch.float32)
    for gradient in gradients:
        for unused in [user for user in gradient.users if is_getitem(user) and not user.users]:
            forward.graph.erase_node(unused)  # that of the mask has no place among the new results
        named = arguments(gradient)
        saved = base_of(named["logsumexp"])
        saved.meta["val"] = log_sums
        inputs = [*list(named.values())[:4], named["out"], saved]
        _replace(gradient, aten._scaled_dot_product_flash_attention_for_cpu_backward.default, *inputs)
    for node in reversed(extras):
        if not node.users:
            forward.graph.erase_node(node)
    forward.meta["val"] = (output, log_sums)
    _replace(forward, aten._scaled_dot_product_flash_attention_for_cpu.default, *list(arguments(forward).values())[:3])
