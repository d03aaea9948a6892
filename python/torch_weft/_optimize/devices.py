"""Where a trace runs, and how its graph differs on NVIDIA's GPUs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from .. import _native
from .._compile.dropout_attention import attention_operands
from .._nodes import aten
from .graph import Node, Uncapturable, in_order, rewritten
from .simplify import ATTENTION
from .sizes import Size

# A tensor on the CPU is copied to the device on each call.
_LARGEST_ON_CPU = 4096
# PyTorch knows the weft device by the last name even before it is registered.
_AUTOCAST_KINDS = ("cpu", "cuda", "privateuseone")


def autocasts() -> tuple[Any, ...]:
    return tuple([torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in _AUTOCAST_KINDS])


def device_for(roots: Sequence[Node], now: Callable[[Size], int]) -> torch.device:
    """What a model on another device works out on the CPU, such as positions, is worked out there too."""
    nodes = [node for node in in_order(roots) if type(node.meta) is not list and node.meta is not None]
    devices = sorted({node.meta.device for node in nodes} - {"cpu"})
    if not devices:
        return torch.device("cpu")
    if len(devices) > 1:
        raise Uncapturable(f"it computes on {' and '.join(devices)}")
    results = set(roots)
    for node in nodes:
        is_large = node.op == "input" and now(math.prod(node.sizes)) > _LARGEST_ON_CPU
        if node.meta.device == "cpu" and (is_large or node in results or node.meta.dtype == torch.float64):
            raise Uncapturable(f"it computes on cpu and {devices[0]}")
    return torch.device(devices[0])


@functools.cache
def has_libraries(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "weft" and _native.offered_devices()[device.index][0] == "cuda")


def for_libraries(roots: Sequence[Node]) -> list[Node]:
    """cuBLASLt and cuDNN take no counts. Their tensor cores gain more on a product than its dead rows cost."""

    def rewrite(_: Node, node: Node) -> Node:
        given = list(node.arguments.values())
        if node.op == "weft.mm":
            left, right, bias = given[:3]
            if bias is None:
                return Node("mm", {"self": left, "mat2": right}, node.meta)
            return Node("addmm", {"self": bias, "mat1": left, "mat2": right, "beta": 1, "alpha": 1}, node.meta)
        if node.op == "weft.attention" and given[-2:] == [None, None]:
            both = Node(ATTENTION, dict(list(node.arguments.items())[:-2]), [node.meta, None])
            return Node("getitem", {"self": both, "index": 0}, node.meta)
        return node

    return rewritten(roots, rewrite)


def attention_on_any_device(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """On CUDA, PyTorch would choose among ops of its own and pad the mask, both by the lengths."""
    is_plain = query.is_cuda and query.dim() == key.dim() == value.dim() == 4 and dropout_p == 0
    is_plain = is_plain and query.shape[3] == value.shape[3] and (enable_gqa or query.shape[1] == key.shape[1])
    if not is_plain or (is_causal and attn_mask is not None):
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    *operands, mask = attention_operands(query, key, value, attn_mask)
    return getattr(aten, ATTENTION).default(*operands, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
