"""What the device's tests share: tensors in any layout, and their twins on the device."""

import torch

LAYOUTS = ("contiguous", "channels_last", "permuted", "gaps")


def laid_out(x, layout, rng):
    """The same values in memory of their own. What lies between them is NaN, so that a stray read shows."""
    order = list(range(x.dim()))
    if layout == "channels_last" and x.dim() > 2:
        order = [0, *order[2:], 1]
    elif layout != "contiguous":
        rng.shuffle(order)
    step, offset = (rng.choice((1, 2)), rng.randint(1, 5)) if layout == "gaps" else (1, 0)
    strides = [0] * x.dim()
    for axis in reversed(order):
        strides[axis] = step
        step *= max(x.shape[axis], 1) + (layout == "gaps" and rng.random() < 0.5)
    memory = torch.full((offset + step,), torch.nan if x.is_floating_point() else 1, dtype=x.dtype)
    return memory.as_strided(x.shape, strides, offset).copy_(x.detach()).detach().requires_grad_(x.requires_grad)


def memory_of(x):
    """All of its storage."""
    return x.detach().as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)


def twin_on(device, x):
    """A copy of its whole storage, seen through the same strides and offset."""
    view = memory_of(x).to(device, copy=True).as_strided(x.shape, x.stride(), x.storage_offset())
    return view.detach().requires_grad_(x.requires_grad)


def strides_of(x):
    """Those that are ever taken."""
    return [stride if size > 1 and x.numel() else None for size, stride in zip(x.shape, x.stride(), strict=True)]


def assert_same(got, want, tolerance=0.0):
    """`got` is on the device and `want` on the CPU, in any nest of lists."""
    if isinstance(want, (list, tuple)):
        for pair in zip(got, want, strict=True):
            assert_same(*pair, tolerance)
        return
    assert got.is_weft
    torch.testing.assert_close(got.cpu(), want, rtol=tolerance, atol=tolerance, equal_nan=True)
