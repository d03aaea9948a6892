"""The copies that `nn.DataParallel` makes. It takes the weft device for its own, but PyTorch has them only for CUDA."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._compat import data_parallel_device_type, wrap_data_parallel_copy


def _device(index: int | None) -> torch.device:
    if index is None:
        return torch.device("weft")
    return torch.device("cpu") if index == -1 else torch.device("weft", index)


def _scatter(
    tensor: torch.Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, _streams: Any
) -> list[torch.Tensor]:
    parts = tensor.chunk(len(devices), dim) if sizes is None else tensor.split_with_sizes(sizes, dim)
    return [part.to(_device(index)) for part, index in zip(parts, devices, strict=sizes is not None)]


def _gather(tensors: Sequence[torch.Tensor], dim: int, destination: int | None) -> torch.Tensor:
    return torch.cat([tensor.to(_device(destination)) for tensor in tensors], dim)


def _broadcast_coalesced(
    tensors: Sequence[torch.Tensor], devices: Sequence[int], _buffer_bytes: int
) -> list[list[torch.Tensor]]:
    return [[tensor.to(_device(index)) for tensor in tensors] for index in devices]


def _for_weft(ours: Callable[..., Any], theirs: Callable[..., Any] | None) -> Callable[..., Any]:
    def copy(given: torch.Tensor | Sequence[torch.Tensor], *args: Any) -> Any:
        tensors = [given] if isinstance(given, torch.Tensor) else given
        is_ours = any(x.device.type == "weft" for x in tensors) or data_parallel_device_type() == "weft"
        return (ours if is_ours or theirs is None else theirs)(given, *args)

    return copy


def register() -> None:
    copies: dict[str, Any] = {"scatter": _scatter, "gather": _gather, "broadcast_coalesced": _broadcast_coalesced}
    for name, function in copies.items():
        wrap_data_parallel_copy(name, functools.partial(_for_weft, function))
