"""Draws from PyTorch's own op database."""

import random

import pytest
import torch
from torch.utils._pytree import tree_leaves

from torch_weft._compile.importer import DTYPES

LARGEST_INPUT = 20_000  # in elements; a few samples are far larger, and take seconds


def results_and_gradients(function, args, kwargs):
    results = tree_leaves(function(*args, **kwargs))
    ends = [y for y in results if torch.is_tensor(y) and y.requires_grad and y.layout == torch.strided]
    leaves = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.requires_grad]
    if not (ends and leaves):
        return results
    tangents = [torch.arange(1.0, y.numel() + 1).sin().view(y.shape).to(y) for y in ends]
    return [*results, *torch.autograd.grad(ends, leaves, tangents, allow_unused=True)]


def draw_samples(op, dtype, count):
    torch.manual_seed(0)
    has_gradient = op.supports_autograd and dtype.is_floating_point and dtype in op.supported_backward_dtypes("cpu")
    # Not op.sample_inputs, which walks the call stack for each sample.
    samples = list(op.sample_inputs_func(op, "cpu", dtype, has_gradient))
    samples = [s for s in samples if not torch.is_tensor(s.input) or s.input.numel() <= LARGEST_INPUT] or samples
    chosen = random.Random(f"{op.full_name} {dtype}").sample(samples, min(len(samples), count))
    return [((sample.input, *sample.args), sample.kwargs) for sample in chosen]


def dtypes_of(op):
    """The first is float32 if the op takes it."""
    taken = [dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu")]
    return sorted(taken, key=lambda dtype: dtype != torch.float32)


@pytest.fixture(autouse=True)
def quick_seeding(monkeypatch):
    """Samples seed often, and torch.manual_seed records a stack trace for each kind of accelerator."""
    monkeypatch.setattr(torch, "manual_seed", torch.default_generator.manual_seed)
