"""Holds each op to PyTorch on the samples of PyTorch's own op database.

Every ATen call that a sample makes, forward or backward, is run again as a graph of one node. That takes about a
millisecond, where torch.compile would take a good part of a second. WEFT_TEST_FULL=1 runs every sample in every dtype.
"""

import os
import random
import warnings

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_weft import _native
from torch_weft._importer import DTYPES

FULL = os.environ.get("WEFT_TEST_FULL") == "1"
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 1e-5, torch.float64: 1e-12}
PLACEMENT = (torch.device, torch.layout, torch.memory_format)

# The valid calls that Weft leaves to PyTorch.
DECLINED = (
    "complex",
    "a mask selects",
    "write to its running statistics",
    "uint8 in fixed point",
    "hold only padding",
    "weight has no channels",
    "too wide to draw",
)


class NotExpressibleError(Exception):
    pass


def op_name(func):
    return func.__name__.removesuffix(".default")


def in_schema_order(func, args, kwargs):
    rest = func._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def run_node(func, args, kwargs, expected):
    """Weft's results for the tensors in `expected`, which is what PyTorch returned."""
    graph, slots = _native.Graph(), []

    def convert(value):
        if isinstance(value, torch.Tensor):
            if value.dtype not in DTYPES or value.layout != torch.strided or value.is_conj() or value.is_neg():
                raise NotExpressibleError
            slots.append(value.detach())
            return graph.add_input(_native.InputKind.TENSOR)
        if isinstance(value, (list, tuple)):
            return [convert(item) for item in value]
        if isinstance(value, torch.dtype) and value in DTYPES:
            return DTYPES[value]
        if value is None or isinstance(value, PLACEMENT):
            return None
        if isinstance(value, (float, str)) or (isinstance(value, int) and -(2**63) <= value < 2**63):
            return value
        raise NotExpressibleError

    values = in_schema_order(func, args, kwargs)
    for position, argument in enumerate(func._schema.arguments):
        if argument.name == "dtype" and isinstance(values[position], int):  # a schema's default
            values[position] = torch.int64
    node = graph.add_node(op_name(func), convert(values))
    if isinstance(expected, (list, tuple)):
        outputs = [graph.add_node("getitem", [node, i]) for i, item in enumerate(expected) if item is not None]
    else:
        outputs = [node]
    for output in outputs:
        graph.add_output(output)
    count = len(slots)
    slots += [None] * len(outputs)
    segment = _native.Segment(graph, range(count), range(count, len(slots)), torch.empty)
    segment.run(slots, _native.Slots([]), 0, None)
    return slots[count:]


def is_close(got, want, tolerance):
    if not tolerance:
        return torch.allclose(got, want, rtol=0, atol=0, equal_nan=True) if got.is_complex() else torch.equal(got, want)
    finite = want[want.isfinite()]
    scale = max(float(finite.abs().max()), 1) if finite.numel() else 1
    return torch.allclose(got.double(), want.double(), rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def in_float64(func, args, kwargs):
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, (args, kwargs))
    args, kwargs = tree_map_only(torch.dtype, lambda d: torch.float64 if d.is_floating_point else d, (args, kwargs))
    return tensors(func(*args, **kwargs))


def tensors(results):
    return [leaf for leaf in tree_leaves(results) if leaf is not None]


def has_free_values(func, args, kwargs, position):
    """Whether PyTorch leaves the values of this result open."""
    name, values = op_name(func), in_schema_order(func, args, kwargs)
    if name == "topk" and not values[4]:
        return True
    if name in ("topk", "kthvalue", "sort") and position == 1:  # the order of ties
        return args[0].unique().numel() < args[0].numel()
    return "empty" in name or (torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name)


def disagreement(func, args, kwargs, expected):
    try:
        results = run_node(func, args, kwargs, expected)
    except NotExpressibleError:
        return None
    except NotImplementedError as error:
        return None if any(reason in str(error) for reason in DECLINED) else repr(error)
    except (RuntimeError, IndexError) as error:
        return repr(error)
    for position, (got, want) in enumerate(zip(results, tensors(expected), strict=True)):
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"result {position} is {summary(got)}, expected {summary(want)}"
        tolerance = TOLERANCES.get(want.dtype, 0)
        if has_free_values(func, args, kwargs, position) or is_close(got, want, tolerance):
            continue
        # Where PyTorch rounds on the way and Weft does not, the more exact result decides.
        if not (tolerance and is_close(got, in_float64(func, args, kwargs)[position].to(want.dtype), tolerance)):
            wrong = ~torch.isclose(got.double(), want.double(), rtol=tolerance, atol=tolerance, equal_nan=True)
            return f"result {position} has {got[wrong][:4].tolist()}, expected {want[wrong][:4].tolist()}"
    return None


def summary(value):
    return tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}".removeprefix("torch."), value)


class Comparing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.compared = 0
        self.faults = []

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        expected = func(*args, **kwargs)
        is_strided = all(x.layout == torch.strided and x.dtype in DTYPES for x in tensors(expected) if torch.is_tensor(x))
        if func.namespace == "aten" and _native.has_op(op_name(func)) and is_strided:
            self.compared += 1
            if fault := disagreement(func, args, kwargs, expected):
                self.faults.append(f"{op_name(func)}{summary(args)} {summary(kwargs)}: {fault}")
        return expected


def run_sample(op, sample):
    outputs = tree_leaves(op(sample.input, *sample.args, **sample.kwargs))
    outputs = [y for y in outputs if torch.is_tensor(y) and y.requires_grad and y.layout == torch.strided]
    inputs = [x for x in tree_leaves((sample.input, sample.args)) if torch.is_tensor(x) and x.requires_grad]
    if outputs and inputs:
        torch.autograd.grad(outputs, inputs, [torch.randn_like(y) for y in outputs], allow_unused=True)


def is_of_interest(op):
    """Leaves out the families that spend their time in ops that Weft lacks."""
    foreign = ("linalg.", "fft.", "special.", "signal.", "sparse.", "jiterator", "torch.", "_segment", "histogram")
    return op.name == "linalg.vector_norm" or not op.name.startswith(foreign)


OPS = [op for op in op_db if is_of_interest(op) and any(dtype in DTYPES for dtype in op.supported_dtypes("cpu"))]


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_agrees_with_pytorch(op):
    choices = random.Random(op.full_name)
    dtypes = [dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu") and dtype != torch.complex128]
    if not FULL:
        dtypes = dict.fromkeys([torch.float32 if torch.float32 in dtypes else dtypes[0], choices.choice(dtypes)])
    mode = Comparing()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for dtype in dtypes:
            torch.manual_seed(0)
            differentiable = dtype.is_floating_point and dtype in op.supported_backward_dtypes("cpu")
            samples = list(op.sample_inputs("cpu", dtype, requires_grad=differentiable and op.supports_autograd))
            for sample in samples if FULL else choices.sample(samples, min(len(samples), 3)):
                with mode:
                    run_sample(op, sample)
    assert not mode.faults, "\n".join(mode.faults[:10])
    if not mode.compared:
        pytest.skip("its samples make no call that Weft has")
