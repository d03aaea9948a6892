"""What the back end does differently for PyTorch's own CUDA tensors."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._compat import OpOverload
from .._nodes import CUDA_ATTENTION, arguments, aten, base_of, hint, hints, is_getitem, is_view, source, value_of
from .importer import runs_on

_FLASH = aten._scaled_dot_product_flash_attention.default
# The engine's limits for cuDNN, in src/devices/cuda/attention.cpp. An error here costs only speed.
_ROW_ALIGNMENT = 8
_WIDEST_HEAD = 256
_WIDEST_HEAD_FOR_GRADIENTS = 128
_OLDEST_CAPABILITY = (8, 0)
# A mask, and the gradient's workspace, take 2 bytes for each score. The engine allows this many on a GPU of 8 GB.
_MOST_SCORES = 1 << 28
# Dropout's mask goes through memory, where PyTorch's kernel draws it in place. Beyond about this many scores that
# should cost more than the two cuts in the graph.
_MOST_SCORES_DROPPED = 1 << 24


def suits_cudnn(
    tensors: Sequence[torch.Tensor], dtype: torch.dtype, *, has_mask: bool, has_gradients: bool, drops: bool = False
) -> bool:
    """Whether the engine should take attention over this query, key and value, computed in `dtype`.

    Without cuDNN it would have no tensor cores, and so be slower than PyTorch.
    """
    query, key, _ = (hints(tensor.shape) for tensor in tensors)
    widths = [hint(tensor.shape[3]) for tensor in tensors]
    most_scores = _MOST_SCORES_DROPPED if drops else _MOST_SCORES if has_mask or has_gradients else math.inf
    device = tensors[0].device
    return (
        runs_on(device)
        and dtype in (torch.float16, torch.bfloat16)
        and all(width % _ROW_ALIGNMENT == 0 for width in widths)
        and max(widths) <= (_WIDEST_HEAD_FOR_GRADIENTS if has_gradients else _WIDEST_HEAD)
        and key[2] > 1
        and math.prod(query[:3]) * key[2] <= most_scores
        and (not torch.cuda.is_available() or torch.cuda.get_device_capability(device) >= _OLDEST_CAPABILITY)
    )


def unify_attention(graph: Graph) -> None:
    """Turns CUDA's three attention ops into the engine's one, which has the CPU's name, where cuDNN will take it.

    Each lays its log-sum-exp out in its own way, so an op is changed together with its gradients or not at all.
    """
    for target in CUDA_ATTENTION:
        for forward in graph.find_nodes(op="call_function", target=target):
            extras = [user for user in forward.users if not (is_getitem(user) and user.args[1] == 0)]
            reached = sorted({node for extra in extras for node in _through_views(extra)})
            gradients = [node for node in reached if not _only_passes_on(node)]
            if _is_plain(forward, bool(gradients)) and all(_is_plain_gradient(node, forward) for node in gradients):
                _rewrite(forward, gradients, [node for node in reached if _only_passes_on(node)])


def _only_passes_on(node: Node) -> bool:
    return is_getitem(node) or is_view(node)


def _through_views(node: Node) -> Iterator[Node]:
    yield node
    if _only_passes_on(node):
        for user in node.users:
            yield from _through_views(user)


def _is_plain(forward: Node, has_gradients: bool) -> bool:
    named = arguments(forward)
    query, key, value = (value_of(named[name]) for name in ("query", "key", "value"))
    has_mask = named.get("attn_bias") is not None
    # Flash attention's causal mask ends at the last key, where the others' starts at the first.
    is_shifted = forward.target is _FLASH and named["is_causal"]
    return (
        not query.is_nested
        and query.dim() == 4
        and named["dropout_p"] == 0
        and not (has_mask and named["is_causal"])
        and (named["scale"] is None or hint(named["scale"]) > 0)
        and suits_cudnn((query, key, value), query.dtype, has_mask=has_mask, has_gradients=has_gradients)
        and (not is_shifted or statically_known_true(query.shape[2] == key.shape[2]))
    )


def _is_plain_gradient(node: Node, forward: Node) -> bool:
    if node.target is not CUDA_ATTENTION[forward.target]:  # type: ignore[index]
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
