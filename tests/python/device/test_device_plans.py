"""Changes one thing at a time between two calls. The second must never get the first's plan, nor the shim's entry."""

import ctypes
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from support import FULL, moved
from support.devices import LAYOUTS, assert_same, laid_out, strides_of, twin_on
from support.replay import TOLERANCES
from torch_weft import _native
from torch_weft._device import shim

FLOATS = (torch.float32, torch.float64)
ANY = (*FLOATS, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8)
AXES = (0, 1, 2, 3, -1)
FLAG = (False, True)

# A function of two tensors, and the values of each of its settings. The tensors' own settings are added below.
CALLS = {
    "add": (lambda x, y, alpha: torch.add(x, y, alpha=alpha), {"dtype": ANY, "alpha": (1, 2, 0, 3)}),
    "scale": (lambda x, y, by: x * by, {"dtype": ANY, "by": (1, 1.0, True, 2, 0.0, -0.0, 0.5, 0.5 + 2**-30)}),
    "sign of zero": (lambda x, y, zero: 1 / torch.full_like(x, zero), {"zero": (0.0, -0.0, 1e-30)}),
    "0-dim operand": (
        lambda x, y, other: x + other,
        {"dtype": ANY, "other": (2, 2.0, torch.tensor(2), torch.tensor(3), torch.tensor(2.0, dtype=torch.float64))},
    ),
    "power": (lambda x, y, exponent: x**exponent, {"exponent": (2, 3, 0.5, -1, 2.0, 0)}),
    "divide": (lambda x, y, mode: torch.div(x - 4, y, rounding_mode=mode), {"mode": (None, "floor", "trunc")}),
    "clamp": (lambda x, y, low, high: x.clamp(low, high), {"low": (None, 2, 3.5), "high": (5, 3.5, 2)}),
    "convert": (lambda x, y, to: x.to(to, copy=True), {"dtype": ANY, "to": (*ANY, torch.bool)}),
    "copy": (lambda x, y, form: x.clone(memory_format=form), {"form": (torch.preserve_format, torch.channels_last)}),
    "in place": (lambda x, y, alias: x.mul_(x if alias else y), {"dtype": ANY, "alias": FLAG}),
    "out": (lambda x, y, into: torch.sub(x, y, out=(x, y, x.clone())[into]), {"into": (0, 1, 2)}),
    "gelu": (lambda x, y, how: F.gelu(x - 4, approximate=how), {"how": ("none", "tanh")}),
    "sum": (
        lambda x, y, axes, keep, to: x.sum(axes, keepdim=keep, dtype=to),
        {"axes": ((0,), (1,), (0, 1), (1, 0), (2, 3), None), "keep": FLAG, "to": (None, *FLOATS)},
    ),
    "variance": (lambda x, y, axis, less: x.var(axis, correction=less), {"axis": AXES, "less": (0, 1, 0.5)}),
    "softmax": (lambda x, y, axis: x.softmax(axis), {"axis": AXES}),
    "sort": (lambda x, y, axis, down: x.sort(dim=axis, descending=down, stable=True), {"axis": AXES, "down": FLAG}),
    "roll": (lambda x, y, by, axis: x.roll(by, axis), {"by": (1, 2, -1), "axis": AXES}),
    "cat": (lambda x, y, count, axis: torch.cat([x, y, x][:count], axis), {"count": (1, 2, 3), "axis": AXES}),
    "pad": (
        lambda x, y, pads, value: F.pad(x, pads, value=value),
        {"pads": ((1, 0), (0, 1), (1, 0, 0, 0), (0, 0, 1, 0)), "value": (0, 1, 1.5)},
    ),
    "product": (lambda x, y, flip: x @ y.mT if flip else x.mT @ y, {"flip": FLAG}),
    "convolution": (
        lambda x, y, stride, pad, bias: F.conv2d(x, y[..., :2, :2], y[:, 0, 0, 0] if bias else None, stride, pad),
        {"stride": (1, 2, (1, 2), (2, 1)), "pad": (0, 1, (0, 1)), "bias": FLAG},
    ),
    "pool": (
        lambda x, y, **settings: F.avg_pool2d(x, 3, 2, 1, **settings),
        {"ceil_mode": FLAG, "count_include_pad": FLAG, "divisor_override": (None, 1, 2)},
    ),
    "norm": (
        lambda x, y, eps, role: F.layer_norm(x, x.shape[3:], eps=eps, **{role: y[0, 0, 0]}),
        {"eps": (0.1, 0.5), "role": ("weight", "bias")},
    ),
    "upsample": (
        lambda x, y, scale, corners: F.interpolate(x, scale_factor=scale, mode="bilinear", align_corners=corners),
        {"scale": (2, 2.1, 1.5), "corners": FLAG},
    ),
}
TENSOR_SETTINGS = {
    "dtype": FLOATS,
    "sizes": ((4, 4, 4, 4), (4, 4, 4, 5), (4, 4, 5, 4), (2, 8, 4, 4), (4, 1, 4, 4)),
    "x_layout": LAYOUTS,
    "y_layout": LAYOUTS,
}


@pytest.fixture(params=[False, True], ids=["hashed", "colliding"])
def hashes(request, device):
    def collide(on):
        _native.collide_hashes(on)
        shim._library.weft_device_collide_hashes(ctypes.c_bool(on))

    collide(request.param)
    yield
    collide(False)


def check_call(device, function, dtype, sizes, x_layout, y_layout, **settings):
    """Gives the number of plans that the call built."""
    pair = [
        laid_out(torch.randint(1, 8, sizes).to(dtype), layout, random.Random(layout)) for layout in (x_layout, y_layout)
    ]
    twins, got = [twin_on(device, x) for x in pair], []
    built = moved("plans_built", lambda: got.extend(tree_leaves(function(*twins, **settings))))
    want = tree_leaves(function(*pair, **settings))
    assert_same(
        got, want, TOLERANCES.get(want[0].dtype, 0) and max(TOLERANCES[want[0].dtype], TOLERANCES.get(dtype, 0))
    )
    assert list(map(strides_of, got)) == list(map(strides_of, want))
    return built


@pytest.mark.usefixtures("hashes")
@pytest.mark.parametrize("name", CALLS)
def test_one_change_between_two_calls(device, name):
    function, own = CALLS[name]
    choices, rng = TENSOR_SETTINGS | own, random.Random(name)
    for _ in range(8 if FULL else 1):
        first = {setting: rng.choice(values) for setting, values in choices.items()}
        for setting, values in choices.items():
            for value in values:
                if value is first[setting]:
                    continue
                torch.weft.empty_cache()
                second = {**first, setting: value}
                try:
                    check_call(device, function, **first)
                    built = check_call(device, function, **second)
                    # Batch axes of the same count make the same product, and a small plain copy needs no plan.
                    assert built > 0 or name == "copy" or math.prod(second["sizes"]) == math.prod(first["sizes"])
                    assert check_call(device, function, **first) == 0
                except AssertionError as error:
                    raise AssertionError(f"{first}, and then {setting}={value}") from error


@pytest.mark.filterwarnings("ignore:Weft cannot run")
def test_the_default_dtype_is_part_of_a_call(device, allow_fallbacks):
    counts = torch.arange(5, device=device)
    assert (counts / 3).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(counts / 3, torch.arange(5) / 3)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_learning_rate_schedule_builds_no_plans(device):
    weight = torch.nn.Parameter(torch.ones(5, device=device))
    optimizer = torch.optim.AdamW([weight])

    def steps(rates):
        for optimizer.param_groups[0]["lr"] in rates:
            weight.grad = torch.ones_like(weight)
            optimizer.step()

    steps([0.1, 0.2])
    assert moved("plans_built", lambda: steps([0.01 * step for step in range(1, 9)])) == 0
