"""Attention with dropout as one op. On the CPU and the weft device PyTorch spells it as products and a softmax, which
store every score.

The mask is drawn as the uncompiled program draws it, and is all that is kept of that size, at a byte for each score.
PyTorch's CUDA kernels draw theirs in place and do not give it out, so there it is a draw of the same distribution.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .._compat import without_autocast
from .calls import example_of, is_plain
from .cuda import suits_cudnn

_PARAMETERS = "query key value attn_mask dropout_p is_causal scale enable_gqa"
_SETTINGS = "float dropout_p, bool is_causal, Tensor? attn_mask, float? scale, Tensor kept"
_Tensor = torch.Tensor

_library = torch.library.Library("weft", "FRAGMENT")
_library.define(f"dropout_attention(Tensor query, Tensor key, Tensor value, {_SETTINGS}) -> (Tensor, Tensor)")
_library.define(
    "dropout_attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor out, Tensor logsumexp, "
    f"{_SETTINGS}) -> (Tensor, Tensor, Tensor)"
)


def tile_dropout_attention(module: GraphModule) -> None:
    nodes = module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    suited = list(filter(_is_suited, nodes))
    for node in suited:
        node.target = attention_with_dropout
    if suited:
        module.recompile()


def _is_suited(node: Node) -> bool:
    given: Any = map_arg({**dict(zip(_PARAMETERS.split(), node.args, strict=False)), **node.kwargs}, example_of)
    operands, mask, p = (
        [given[name] for name in ("query", "key", "value")],
        given.get("attn_mask"),
        given.get("dropout_p"),
    )
    if not isinstance(p, float) or not 0 < p < 1 or not isinstance(given.get("scale") or 0.0, (int, float)):
        return False
    if not all(is_plain(x) and x.dim() == 4 and x.numel() > 0 for x in operands):
        return False
    query, key, value = operands
    if query.is_cuda:
        out = example_of(node)  # whose dtype is autocast's
        if not suits_cudnn(operands, out.dtype, has_mask=mask is not None, has_gradients=out.requires_grad, drops=True):
            return False
    elif query.device.type not in ("cpu", "weft"):
        return False
    is_grouped = query.shape[1] == key.shape[1] or given.get("enable_gqa", False)
    has_plain_mask = mask is None or (is_plain(mask) and not mask.requires_grad and not given.get("is_causal"))
    return bool(has_plain_mask and is_grouped and key.shape[:3] == value.shape[:3] and query.shape[0] == key.shape[0])


def attention_with_dropout(
    query: _Tensor,
    key: _Tensor,
    value: _Tensor,
    attn_mask: _Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> _Tensor:
    query, key, value, attn_mask = attention_operands(query, key, value, attn_mask)
    kept = _draw_mask(query, (*query.shape[:3], key.shape[2]), dropout_p)
    return torch.ops.weft.dropout_attention.default(query, key, value, dropout_p, is_causal, attn_mask, scale, kept)[0]  # type: ignore[no-any-return]


def attention_operands(
    query: _Tensor, key: _Tensor, value: _Tensor, attn_mask: _Tensor | None
) -> tuple[_Tensor, _Tensor, _Tensor, _Tensor | None]:
    """As PyTorch's attention hands them to a fused op: after autocast, and with a mask to add."""
    kind = query.device.type

    def as_autocast_would(x: _Tensor) -> _Tensor:
        is_cast = torch.is_autocast_enabled(kind) and x.is_floating_point() and x.dtype != torch.float64
        return x.to(torch.get_autocast_dtype(kind)) if is_cast else x

    query, key, value = map(as_autocast_would, (query, key, value))
    if attn_mask is not None:
        is_bool = attn_mask.dtype == torch.bool
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype) if is_bool else as_autocast_would(attn_mask)
    return query, key, value, attn_mask


def _draw_mask(query: _Tensor, sizes: tuple[int, ...], p: float) -> _Tensor:
    if query.device.type != "weft":
        return query.new_empty(sizes, dtype=torch.bool).bernoulli_(1 - p)
    # There PyTorch's dropout is this op, whose mask depends only on its input's sizes.
    return torch.native_dropout(query.new_zeros(()).expand(sizes), p, True)[1]


# The kernels below are for when a graph is run op by op.


def _scale(query: _Tensor, scale: float | None) -> float:
    return query.shape[3] ** -0.5 if scale is None else scale


def _weights(query: _Tensor, key: _Tensor, value: _Tensor, *settings: Any) -> tuple[_Tensor, ...]:
    """Before dropout, with the log-sum-exp, and each head's keys and values."""
    _, is_causal, mask, scale, kept = settings
    wide = torch.promote_types(query.dtype, torch.float32)
    keys, values = (x.to(wide).repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    with without_autocast():
        scores = query.to(wide) @ keys.mT * _scale(query, scale) + (0 if mask is None else mask)
    scores = scores.masked_fill(torch.ones_like(kept).triu(1), -torch.inf) if is_causal else scores
    log_sums = scores.logsumexp(-1).nan_to_num(torch.nan, torch.inf, 0)
    return (scores - log_sums[..., None]).exp(), log_sums, keys, values


def _by_definition(query: _Tensor, key: _Tensor, value: _Tensor, *settings: Any) -> tuple[_Tensor, _Tensor]:
    weights, log_sums, _, values = _weights(query, key, value, *settings)
    with without_autocast():
        return (weights * settings[4] / (1 - settings[0]) @ values).to(query.dtype), log_sums


def _gradients(
    grad: _Tensor, query: _Tensor, key: _Tensor, value: _Tensor, out: _Tensor, _: Any, *settings: Any
) -> Any:
    p, _, _, scale, kept = settings
    weights, _, keys, values = _weights(query, key, value, *settings)
    grad, factors = grad.to(weights.dtype), kept.to(weights.dtype) / (1 - p)
    with without_autocast():
        scores = weights * (grad @ values.mT * factors - (grad * out).sum(-1, keepdim=True)) * _scale(query, scale)
        by_head = (scores @ keys, scores.mT @ query.to(weights.dtype), (weights * factors).mT @ grad)
    pairs = zip((query, key, value), by_head, strict=True)
    return tuple(torch.empty_like(x).copy_(each.unflatten(1, (x.shape[1], -1)).sum(2)) for x, each in pairs)


def _results_like(query: _Tensor, key: _Tensor, value: _Tensor, *_: Any) -> tuple[_Tensor, _Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty((*query.shape[:3], value.shape[3])), query.new_empty(query.shape[:3], dtype=wide)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    query, key, value, ctx.p, ctx.is_causal, mask, ctx.scale, kept = inputs
    ctx.save_for_backward(query, key, value, *output, mask, kept)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: _Tensor, _: Any) -> Any:
    *tensors, mask, kept = ctx.saved_tensors
    op = torch.ops.weft.dropout_attention_backward.default
    return *op(grad, *tensors, ctx.p, ctx.is_causal, mask, ctx.scale, kept), *[None] * 5


_library.impl("dropout_attention", _by_definition, "CompositeExplicitAutograd")
_library.impl("dropout_attention_backward", _gradients, "CompositeExplicitAutograd")
torch.library.register_fake("weft::dropout_attention", _results_like, lib=_library)
torch.library.register_fake(
    "weft::dropout_attention_backward", lambda _, *given: tuple(map(torch.empty_like, given[:3])), lib=_library
)
torch.library.register_autograd("weft::dropout_attention", _backward, setup_context=_save, lib=_library)
