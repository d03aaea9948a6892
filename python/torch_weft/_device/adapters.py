"""What PyTorch does for its own devices, and offers no hook for. Other devices' tensors pass as before."""

import functools
import inspect
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage
from torch.utils.data import get_worker_info

from .._compat import has_meta_kernel, never_compile, never_inline, suggest_memory_format, tracing_tables, tree_map_only
from .._native import Trait
from .._ops import ops_with
from . import module, shim


def register() -> None:
    fake_kernels, decompositions = tracing_tables()
    for op in (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default):
        fake_kernels[op] = _traced_as_on_the_cpu(fake_kernels[op])
    fake_kernels.setdefault(torch.ops.aten.pixel_shuffle.default, _traced_pixel_shuffle)
    for sampler in ops_with(Trait.RANDOM):
        if not has_meta_kernel(sampler):
            fake_kernels.setdefault(sampler, _traced_without_drawing)
    unpool = torch.ops.aten.max_unpool2d.default
    decompositions[unpool] = _in_the_inputs_format(decompositions[unpool])
    ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
    torch.UntypedStorage.share_memory_ = _refusing_to_share(torch.UntypedStorage.share_memory_)  # type: ignore[method-assign]
    # Dynamo leaves torch.cuda alone, but would take torch.weft for the user's code and compile it.
    never_compile(function for _, function in inspect.getmembers(module, inspect.isfunction))
    never_inline(shim.call)


def _traced_as_on_the_cpu(trace: Callable[..., Any]) -> Callable[..., Any]:
    """Tracing takes an unknown device's convolutions to be contiguous, where the weft device has the CPU's strides."""

    def traced(fake_mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        with fake_mode:
            devices = {x.device for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)}
        if len(devices) != 1 or (device := devices.pop()).type != "weft":
            return trace(fake_mode, op, *args, **kwargs)
        with fake_mode:
            args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
        results = trace(fake_mode, op, *args, **kwargs)
        with fake_mode:
            return tree_map_only(torch.Tensor, lambda x: x.to(device), results)

    return traced


def _traced_pixel_shuffle(fake_mode: Any, op: Any, x: torch.Tensor, factor: int) -> Any:
    with fake_mode:
        return op(x.cpu(), factor).to(x.device) if x.device.type == "weft" else NotImplemented


def _traced_without_drawing(fake_mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Tracing runs an op that has no meta kernel, and restores only the generators of the devices that it knows."""
    operands = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
    with fake_mode:
        if operands[0].device.type != "weft":
            return NotImplemented
        return operands[0].new_empty(torch.broadcast_shapes(*(x.shape for x in operands)))


def _in_the_inputs_format(decompose: Callable[..., Any]) -> Callable[..., Any]:
    """Tracing runs this decomposition, which keeps channels-last only for the devices that it knows."""

    @functools.wraps(decompose)
    def decomposed(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = decompose(x, *args, **kwargs)
        return result.contiguous(memory_format=suggest_memory_format(x)) if x.device.type == "weft" else result

    return decomposed


def _refusing_to_share(share: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch takes a device's memory to be shared already, so a forked child's writes would be lost."""

    @functools.wraps(share)
    def share_memory_(storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        if storage.device.type == "weft":
            raise RuntimeError(
                f"share_memory_: got memory on {storage.device}, which cannot be shared with another process, expected "
                'a CPU tensor. torch.compile(backend="weft") runs on shared CPU tensors.'
            )
        return share(storage, *args, **kwargs)

    return share_memory_


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    """A DataLoader worker's batch travels as a copy. An error would be lost on its queue, and the loader would hang."""
    if storage.device.type != "weft":
        return reduce_storage(storage)
    if get_worker_info() is None:
        raise RuntimeError("A weft tensor's memory cannot be shared with another process; send tensor.cpu() instead")
    return _to_device, (storage.cpu(), storage.device)


def _to_device(storage: torch.UntypedStorage, device: torch.device) -> Any:
    return storage.to(device=device)
