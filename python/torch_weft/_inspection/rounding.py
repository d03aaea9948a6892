"""Tells a wrong result from one that was only rounded otherwise.

A result may be off by its dtype's tolerance. If it is off by more, the work is done again with noise of about that
size, and it may also be off by a few times what the noise moves it. That allows for sums that cancel, and for a value
that falls on the other side of a ReLU's zero. Both go by the whole tensor, so there is also a ceiling that nothing
raises: a small share of an element's own terms for one op, and less than the result for many.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from .._compat import OpOverload, is_mutable, tree_map_only
from .._journal import OpMode
from .._native import Cost
from .._nodes import tensors_in
from .._ops import cost_of

Key = TypeVar("Key")

# Three times the most that a Winograd convolution is off by. Half-precision ops sum in float32, and round once.
_ROUNDINGS = {torch.float64: 512, torch.float32: 512}
_HALF_ROUNDINGS = 4
_NOISE_TO_TOLERANCE = 0.25
_SLACK_TO_MOVEMENT = 4
_CEILING_TO_RESULT = 0.5
# A value on the other side of a kink adds or drops a whole term of a gradient, and a small batch has few.
_CEILING_TO_GRADIENT = 0.95


def tolerance(dtype: torch.dtype) -> float:
    """As a share of an element's size plus the tensor's root mean square."""
    dtype = dtype.to_real()
    return torch.finfo(dtype).eps * _ROUNDINGS.get(dtype, _HALF_ROUNDINGS) if dtype.is_floating_point else 0.0


def widened(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().cpu()
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _finite_sizes(tensor: torch.Tensor) -> torch.Tensor:
    return widened(tensor).abs().nan_to_num(0, 0, 0)


def largest(tensor: torch.Tensor) -> float:
    return float(tensor.max()) if tensor.numel() else 0.0


def _root_mean_square(sizes: torch.Tensor) -> float:
    most = largest(sizes)
    return most * float((sizes / most).square().mean().sqrt()) if most else 0.0


def distance(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    """For each element. It is zero between equal infinities or two NaNs, and infinite from a number to either."""
    a, b = widened(got), widened(want)
    apart = (a - b).abs().nan_to_num(torch.inf, torch.inf).masked_fill((a == b) | (a.isnan() & b.isnan()), 0)
    if got.dtype == want.dtype == torch.int64:  # which float64 does not hold in full
        return apart.maximum((got.cpu() != want.cpu()).double())
    return apart


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """The element that is furthest off, of those that are off by too much."""

    error: float
    allowed: float
    details: str


def ceilings(results: Mapping[Key, torch.Tensor], are_gradients: bool = False) -> dict[Key, float]:
    """For each part of one result, an error that is too large however unstable the work is.

    A part may be nothing but the rounding errors of the others, as the gradient of a bias before a batch norm is.
    """
    sizes = {key: largest(_finite_sizes(tensor)) for key, tensor in results.items()}
    shares = {key: tolerance(tensor.dtype) for key, tensor in results.items()}
    whole = max((size for key, size in sizes.items() if shares[key]), default=0.0)
    most = _CEILING_TO_GRADIENT if are_gradients else _CEILING_TO_RESULT
    return {key: most * max(size, shares[key] * whole) for key, size in sizes.items()}


def mismatch(
    got: torch.Tensor, wants: Sequence[torch.Tensor], share: float, slack: Any = 0.0, ceiling: Any = torch.inf
) -> Mismatch | None:
    """Each element has to be near that of one of `wants`, of which the first has the right dtype and sizes."""
    if (got.dtype, got.shape) != (wants[0].dtype, wants[0].shape):
        details = (
            f"got {got.dtype} of sizes {list(got.shape)}, expected {wants[0].dtype} of sizes {list(wants[0].shape)}"
        )
        return Mismatch(torch.inf, 0, details)
    sizes = _finite_sizes(wants[0])
    allowed = (share if tolerance(got.dtype) else 0) * (sizes + _root_mean_square(sizes)) + slack
    allowed = allowed.clamp(max=ceiling)
    errors = torch.stack([distance(got, want) for want in wants]).amin(0)
    wrong = errors > allowed
    if not wrong.any():
        return None
    index = tuple(int(axis) for axis in torch.unravel_index(errors.masked_fill(~wrong, -1).argmax(), errors.shape))
    values = f"got {widened(got)[index].item():.7g}, expected {widened(wants[0])[index].item():.7g}"
    details = f"{int(wrong.sum())} of {wrong.numel()} elements differ; at {list(index)}, {values}"
    return Mismatch(float(errors[index]), float(allowed[index]), details)


class Noise(OpMode):
    """As a mode, it disturbs the result of each op as rounding might."""

    def __init__(self, seed: int, sign: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)
        self._sign = sign

    def disturbed(self, tensor: torch.Tensor, share: float, is_sum: bool = False) -> torch.Tensor:
        if not tolerance(tensor.dtype) or tensor.layout != torch.strided or tensor.is_nested:
            return tensor
        sizes = _finite_sizes(tensor)
        noise = torch.randn(sizes.shape, dtype=sizes.dtype, device="cpu", generator=self._generator)
        noise *= self._sign * _NOISE_TO_TOLERANCE * share * (sizes + (_root_mean_square(sizes) if is_sum else 0))
        return torch.empty_like(tensor).copy_((widened(tensor) + noise).to(tensor.dtype))

    def run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        operands = tensors_in([*args, *kwargs.values()])
        if op.is_view or is_mutable(op) or not any(tolerance(tensor.dtype) for tensor in operands):
            return result
        # The error of a sum goes by the size of its terms, whatever its own.
        is_sum = cost_of(op) != Cost.FEW_TERMS
        return tree_map_only(torch.Tensor, lambda item: self.disturbed(item, tolerance(item.dtype), is_sum), result)


def _noises() -> Iterator[Noise]:
    """With both signs, so that a value near a threshold is sure to be pushed across it."""
    return (Noise(seed, sign) for seed in range(2) for sign in (1, -1))


def slacks(
    calm: Mapping[Key, torch.Tensor], run: Callable[[Noise], Mapping[Key, torch.Tensor]], by_element: bool = False
) -> dict[Key, Any]:
    """For each of the results `calm`, how much more it may be off by, given how `run` answers to noise."""
    found: dict[Key, Any] = {key: torch.zeros((), dtype=torch.float64, device="cpu") for key in calm}
    for noise in _noises():
        for key, noisy in run(noise).items():
            if key in calm and noisy.shape == calm[key].shape:
                moved = _SLACK_TO_MOVEMENT * distance(noisy, calm[key]).nan_to_num(0, 0, 0)
                found[key] = found[key].clamp(min=moved if by_element else largest(moved))
    return found
