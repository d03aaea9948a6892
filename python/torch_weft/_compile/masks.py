"""Dropout's masks on the CPU: the very ones that PyTorch draws, several times sooner."""

import functools

import torch

from .. import _native
from .._compat import is_intercepted
from .strides import is_dense

# With fewer, copying the generator's state costs more than is gained.
FEWEST_ELEMENTS = 1 << 13


def bernoulli_(mask: torch.Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> torch.Tensor:
    is_plain = type(mask) is torch.Tensor and mask.is_cpu and mask.dtype == torch.bool and not is_intercepted()
    suits = is_plain and mask.numel() >= FEWEST_ELEMENTS and is_dense(mask) and draws_as_pytorch()
    if suits and _draw(mask, p, generator or torch.default_generator):
        return mask
    return mask.bernoulli_(p, generator=generator)


def _draw(mask: torch.Tensor, p: float, generator: torch.Generator) -> bool:
    before = generator.get_state()
    after = before.clone()
    # Another thread may have drawn meanwhile.
    if not _native.draw_bernoulli(after, p, mask) or not generator.get_state().equal(before):
        return False
    generator.set_state(after)
    return True


@functools.cache
def draws_as_pytorch() -> bool:
    """Some of its builds draw with MKL instead."""
    ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
    got, wanted = (torch.empty(FEWEST_ELEMENTS + 1, dtype=torch.bool, device="cpu") for _ in range(2))
    wanted.bernoulli_(0.3, generator=theirs)
    return _draw(got, 0.3, ours) and got.equal(wanted) and ours.get_state().equal(theirs.get_state())
