"""What the tests share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_weft
from support.devices import twin_on

ROOT = Path(__file__).resolve().parents[3]
BUILD = ROOT / "build" / "dev"
FULL = os.environ.get("WEFT_TEST_FULL") == "1"
slow = pytest.mark.skipif(not FULL, reason="runs in make test-full")


def output_of(command, **environment):
    done = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


def in_a_new_process(script, **environment):
    return output_of([sys.executable, "-c", f"import torch, torch_weft\n{script}"], **environment)


def weft(function, **settings):
    return torch.compile(function, backend="weft", **{"fullgraph": True, **settings})


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def sliced(tensor):
    """The same values, with gaps and an offset."""
    padded = torch.full([2 * size + 1 for size in tensor.shape], torch.nan, dtype=tensor.dtype)
    return padded[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


TANGENTS = {
    "contiguous": lambda shape: torch.randn(shape),
    "channels_last": lambda shape: channels_last(torch.randn(shape)),
    "sliced": lambda shape: sliced(torch.randn(shape)),
    "expanded": lambda shape: torch.tensor(0.5).expand(shape),
}


def check(function, *inputs, compiled=None, **settings):
    """Compares outputs, their strides, the inputs afterwards and all gradients with eager's."""

    def run(route):
        copies = [twin_on("cpu", value) if isinstance(value, torch.Tensor) else value for value in inputs]
        outputs = tree_leaves(route(*copies))
        ends = [output for output in outputs if getattr(output, "requires_grad", False)]
        leaves = [copy for copy in copies if getattr(copy, "requires_grad", False)]
        generator = torch.Generator().manual_seed(1)
        tangents = [torch.randn(end.shape, dtype=end.dtype, generator=generator) for end in ends]
        gradients = torch.autograd.grad(ends, leaves, tangents, materialize_grads=True) if ends else ()
        return [output.stride() for output in outputs if torch.is_tensor(output)], [outputs, copies, gradients]

    want_strides, want = run(function)
    got_strides, got = run(compiled or weft(function, **settings))
    assert_close(got, want)
    assert got_strides == want_strides


def moved(counter, work):
    before = torch_weft.stats()[counter]
    work()
    return torch_weft.stats()[counter] - before


def copies_made(work):
    """By PyTorch and by Weft together."""
    with torch.profiler.profile() as profile:
        ours = moved("layout_copies", work)
    return ours + sum(event.name == "aten::copy_" for event in profile.events())


def randomise(model):
    """Fresh norms are the identity and fresh biases often zero, which hides faults."""
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.dim() == 1:
                tensor.add_(0.3 * torch.rand_like(tensor))
    return model


def conv_block(channels=8):
    conv = torch.nn.Conv2d(channels, channels, 3, padding=1, bias=False)
    return randomise(torch.nn.Sequential(conv, torch.nn.BatchNorm2d(channels), torch.nn.ReLU()))


def check_both_routes(function, *inputs, tolerance=1e-4):
    """Compares outputs and gradients with eager's, compiled and on the device. The test needs the `device` fixture."""

    def run(route, place):
        copies = [twin_on(place, x) for x in inputs]
        outputs = tree_leaves(route(*copies))
        ends = [output for output in outputs if output.requires_grad]
        generator = torch.Generator().manual_seed(1)
        tangents = [torch.randn(end.shape, dtype=end.dtype, generator=generator).to(place) for end in ends]
        leaves = [copy for copy in copies if copy.requires_grad]
        gradients = torch.autograd.grad(ends, leaves, tangents, materialize_grads=True) if ends else ()
        return [x.detach().cpu() for x in (*outputs, *gradients)]

    want = run(function, "cpu")
    for got in (run(weft(function), "cpu"), run(function, torch_weft.device())):
        for ours, theirs in zip(got, want, strict=True):
            scale = max(1, float(theirs.abs().nan_to_num(0, 0, 0).max())) if theirs.numel() else 1
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
