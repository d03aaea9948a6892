"""Keeps tracing from taking apart the ops that the engine runs better whole: upsampling and recurrent layers.

PyTorch would spell the first as index tensors, and unroll the second for one length.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._compat import OpOverload, call_kernel, suggest_memory_format, tracing_tables, wrap_traced_kernels
from .._native import definitions
from .._ops import aten_op
from .._recurrent import LAYERS, run_layers


class _Thread(threading.local):
    depth = 0


_thread = _Thread()


@contextlib.contextmanager
def keeping_ops_whole() -> Iterator[None]:
    """For what this thread traces."""
    _install()
    if hasattr(torch.ops.torchvision, "nms"):
        _let_few_boxes_be_kept()
    _thread.depth += 1
    try:
        yield
    finally:
        _thread.depth -= 1


def _instead(own: Callable[..., Any]) -> Callable[[str, Any], Any]:
    """`own` gets the kernel's dispatch key, PyTorch's kernel and the call's arguments."""

    def wrap(key: str, kernel: Any) -> Any:
        def chosen(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            is_ours = _thread.depth > 0 and x.device.type in ("cpu", "weft")
            return own(key, kernel, x, *args, **kwargs) if is_ours else kernel(x, *args, **kwargs)

        return chosen

    return wrap


def _layers(op: OpOverload, key: str, kernel: Any, *args: Any) -> Any:
    return kernel(*args) if (result := run_layers(op, *args)) is NotImplemented else result


def _as_it_is(op: OpOverload, key: str, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    return call_kernel(op, "Autograd", *args, **kwargs) if key == "Autograd" else NotImplemented


def _with_sizes(op: OpOverload, key: str, kernel: Any, x: torch.Tensor, sizes: Any, *rest: Any) -> Any:
    """From the overload that takes either sizes or factors."""
    *options, factors = rest
    if (sizes is None) == (factors is None) or len(sizes or factors) != x.dim() - 2:
        return kernel(x, sizes, *rest)  # for its error
    sizes = sizes or [
        size * int(factor) if factor == int(factor) else torch.sym_int(size * factor)
        for size, factor in zip(x.shape[2:], factors, strict=True)
    ]
    return op(x, sizes, *options, *(factors or [None] * len(sizes)))


def _traced_gradient(fake_mode: Any, op: Any, grad: torch.Tensor, _: Any, sizes: Any, *rest: Any, **named: Any) -> Any:
    """PyTorch's own meta kernel would fix the sizes."""
    if all(isinstance(size, int) for size in (*sizes, *grad.shape)):
        return NotImplemented
    with fake_mode:
        return torch.empty(sizes, dtype=grad.dtype, device=grad.device, memory_format=suggest_memory_format(grad))


@functools.cache
def _install() -> None:
    fake_kernels, _ = tracing_tables()
    for op in LAYERS:
        wrap_traced_kernels(op, _instead(functools.partial(_layers, op)))
    for name in (definition.name for definition in definitions() if "upsample" in definition.name):
        if (op := aten_op(name)) is not None and name.endswith("_backward"):
            fake_kernels.setdefault(op, _traced_gradient)
        elif op is not None:
            wrap_traced_kernels(op, _instead(functools.partial(_as_it_is, op)))
            wrap_traced_kernels(aten_op(f"{name}.vec"), _instead(functools.partial(_with_sizes, op)))


@functools.cache
def _let_few_boxes_be_kept() -> None:
    """torchvision's own fake kernel makes a graph assert that two are."""

    def kept(boxes: torch.Tensor, scores: torch.Tensor, threshold: float) -> torch.Tensor:
        return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.long)

    torch.library.register_fake("torchvision::nms", kept, allow_override=True)
