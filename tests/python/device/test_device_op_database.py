"""Holds the device to the CPU on the samples of PyTorch's own op database, each in a layout drawn at random.

It compares values, gradients, strides and aliases, and for the in-place and out= forms all of the memory that they
could reach. Fall-backs count too. WEFT_TEST_FULL=1 takes every op, every dtype and more samples.
"""

import random

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from support import FULL
from support.devices import LAYOUTS, assert_same, laid_out, memory_of, strides_of, twin_on
from support.op_samples import draw_samples, dtypes_of, quick_seeding, results_and_gradients  # noqa: F401
from support.replay import TOLERANCES, has_free_values, is_close, op_name, summary

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("allow_fallbacks")]

# Ops that are left out, by the start of their names.
LEFT_OUT = {
    "jiterator": "it is CUDA's alone",
    "sparse.": "its samples are sparse, and so have no layouts to draw",
    "to_sparse": "likewise",
    "torch.ops.aten._scaled_dot_product": "called directly, the CPU's kernel misreads a last axis that has a step",
    "grid_sampler_3d": "its samples take ten seconds, and nn.functional.grid_sample covers it",
}
# Forms that are left out.
FORMS_LEFT_OUT = {
    ("addbmm", "in_place"): "the CPU resizes a tensor that has to be broadcast, which other ops refuse",
    ("fft.ihfft2", "into_out"): "over one axis, PyTorch leaves out unwritten on every device",
    ("fft.ihfftn", "into_out"): "likewise",
}
# Ops whose results may have other strides than the CPU's.
OTHER_STRIDES = {
    "nn.functional.conv_transpose3d": "the CPU's depend on which of its kernels it picks",
}
# Ops where the CPU is the less exact, with a tolerance that covers its error.
COARSE = {
    "nn.functional.hardsigmoid": (1e-7, "its float64 gradient multiplies by 1/6 rounded to float32"),
    "nn.functional.interpolate.inter-area": (1e-7, "its float64 kernel has float32 weights"),
    "digamma": (1e-9, "its gradient is trigamma, whose series stops early"),
    "polygamma": (1e-9, "likewise"),
}
# The arguments that PyTorch wants on the CPU whatever the device, by their place.
ON_THE_CPU = {"tensor_split": 1}

OPS = [op for op in op_db if dtypes_of(op) and not op.full_name.startswith(tuple(LEFT_OUT))]


def tensors_in(nest):
    return [leaf for leaf in tree_leaves(nest) if torch.is_tensor(leaf)]


class Freedom(TorchDispatchMode):
    """Finds how many of a call's first results PyTorch pins down."""

    pinned = None

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        first, second = (has_free_values(func, args, kwargs or {}, position) for position in (0, 1))
        if "empty" not in op_name(func) and (first or second):
            is_tie = not first
            self.pinned = 1 if is_tie and self.pinned != 0 else 0
        return func(*args, **(kwargs or {}))


def functional(op, args, kwargs):
    return results_and_gradients(op.op, args, kwargs)


def in_place(op, args, kwargs):
    with torch.no_grad():
        assert op.inplace_variant(*args, **kwargs) is args[0]
    return [args[0].detach(), memory_of(args[0])]


def into_out(op, args, kwargs):
    outs = tensors_in(kwargs["out"])
    with torch.no_grad():
        op.op(*args, **kwargs)
    return [part for out in outs for part in (out, memory_of(out))]


def copied_into_out(op, args, kwargs):
    """What out= means. Some of the CPU's own kernels take every out to be contiguous."""
    outs = tensors_in(kwargs.pop("out"))
    with torch.no_grad():
        for out, result in zip(outs, tensors_in(op.op(*args, **kwargs)), strict=True):
            out.copy_(result)
    return [part for out in outs for part in (out, memory_of(out))]


class Case:
    """One form of one sample."""

    def __init__(self, form, op, args, kwargs):
        self.form, self.op, self.args, self.kwargs = form, op, args, kwargs

    def run(self, device, widen=False):
        def place(value):
            if torch.is_tensor(value):
                if widen and value.is_floating_point():
                    wide = memory_of(value).double().as_strided(value.shape, value.stride(), value.storage_offset())
                    return wide.detach().requires_grad_(value.requires_grad)
                return twin_on(device, value)
            if isinstance(value, torch.dtype) and widen and value.is_floating_point:
                return torch.float64
            return device if isinstance(value, (str, torch.device)) and str(value) == "cpu" else value

        args, kwargs = tree_map(place, (list(self.args), self.kwargs))
        if (position := ON_THE_CPU.get(self.op.name)) is not None:
            args[position] = self.args[position]
        form = copied_into_out if self.form is into_out and device == "cpu" else self.form
        inputs = tensors_in((args, kwargs))
        return form(self.op, args, kwargs), inputs

    def is_valid(self, with_plain_outs=True):
        """Whether the CPU takes this form. In another layout, an out makes some of its kernels write out of bounds."""
        if (self.op.name, self.form.__name__) in FORMS_LEFT_OUT:
            return False
        args, kwargs = tree_map_only(torch.Tensor, lambda x: twin_on("cpu", x), (self.args, self.kwargs))
        if self.form is into_out and with_plain_outs:
            kwargs["out"] = tree_map(torch.Tensor.contiguous, kwargs["out"])
        try:
            self.form(self.op, args, kwargs)
        except (RuntimeError, TypeError, ValueError):
            return False
        return True

    def fault(self, device):
        """None if the device agrees with the CPU."""
        wanted, cpu_inputs = self.run("cpu")
        try:
            results, inputs = self.run(device)
        except Exception as error:
            return repr(error)[:300] if self.is_valid(with_plain_outs=False) else None
        if len(results) != len(wanted):
            return f"{len(results)} results, expected {len(wanted)}"
        for position, (got, want) in enumerate(zip(results, wanted, strict=True)):
            if not torch.is_tensor(want):
                fault = None if got == want or (got != got and want != want) else f"is {got}, expected {want}"
            elif not torch.is_tensor(got) or (got.dtype, got.shape) != (want.dtype, want.shape):
                fault = f"is {summary(got)}, expected {summary(want)}"
            elif want.layout != torch.strided:
                fault = None
            else:
                fault = self.value_fault(position, got.detach().cpu(), want.detach())
                is_gradient = any(x.requires_grad for x in inputs) and not want.requires_grad
                if not fault and not is_gradient:
                    fault = self.layout_fault(got, inputs, want, cpu_inputs)
            if fault:
                return f"result {position} {fault}"
        return None

    def layout_fault(self, got, inputs, want, cpu_inputs):
        if inputs and not got.is_weft:
            return f"is on {got.device}"
        if strides_of(got) != strides_of(want) and self.op.name not in OTHER_STRIDES:
            return f"has strides {got.stride()}, expected {want.stride()}, from {[x.stride() for x in inputs]}"
        if [torch._C._is_alias_of(got, x) for x in inputs] != [torch._C._is_alias_of(want, x) for x in cpu_inputs]:
            return "shares memory with other inputs than on the CPU"
        return None

    def value_fault(self, position, got, want):
        if want.is_complex():
            got, want = (torch.view_as_real(x.resolve_conj()) for x in (got, want))
        # A sample is several calls, and its least exact tensor bounds them all.
        dtypes = [x.dtype for x in (want, *tensors_in((self.args, self.kwargs)))]
        tolerance = max(TOLERANCES.get(dtype, 0) for dtype in dtypes) if want.is_floating_point() else 0
        if coarse := COARSE.get(self.op.full_name) or COARSE.get(self.op.name):
            tolerance = max(tolerance, coarse[0])
        if self.op.name == "polygamma":  # at a pole, the CPU's trigamma gives a large number and not infinity
            want = want.masked_fill((want > 1e12) & got.isposinf(), torch.inf)
        if is_close(got, want, tolerance) or "empty" in self.op.name:
            return None
        with Freedom() as freedom:
            self.run("cpu")
        if freedom.pinned is not None and position >= freedom.pinned:
            return None
        # Where the CPU's own rounding shows, the device may be as far from the exact result as that.
        if tolerance and not want.is_complex():
            exact = self.run("cpu", widen=True)[0][position].detach()
            exact = torch.view_as_real(exact.resolve_conj()) if exact.is_complex() else exact
            error = float(((want - exact).abs() / exact.abs().clamp(min=1)).nan_to_num(0, 0, 0).max())
            if is_close(got, exact.to(want.dtype), tolerance + 2 * error):
                return None
        wrong = ~torch.isclose(got.double(), want.double(), rtol=tolerance, atol=tolerance, equal_nan=True)
        return f"has {got[wrong][:4].tolist()}, expected {want[wrong][:4].tolist()}"


def cases_of(op, args, kwargs, rng):
    def anyhow(x):
        layout = rng.choice((*LAYOUTS, None))
        return x if layout is None else laid_out(x, layout, rng)

    args, kwargs = tree_map_only(torch.Tensor, anyhow, (args, kwargs))
    plain = Case(functional, op, args, kwargs)
    if not plain.is_valid():
        return
    yield plain
    if op.inplace_variant and torch.is_tensor(args[0]):
        yield from filter(Case.is_valid, [Case(in_place, op, args, kwargs)])
    if op.supports_out:
        with torch.no_grad():
            results = op.op(*args, **kwargs)
        if all(torch.is_tensor(x) and x.layout == torch.strided for x in tree_leaves(results)):
            outs = [laid_out(torch.ones_like(x), rng.choice(LAYOUTS), rng) for x in tree_leaves(results)]
            out = outs[0] if torch.is_tensor(results) else tuple(outs)
            yield from filter(Case.is_valid, [Case(into_out, op, args, {**kwargs, "out": out})])


@pytest.mark.parametrize("op", OPS if FULL else random.Random(0).sample(OPS, 200), ids=lambda op: op.full_name)
def test_the_device_agrees_with_the_cpu(device, op):
    rng = random.Random(op.full_name)
    first, *others = dtypes_of(op)
    faults, count = [], 0
    for dtype in (first, *(others if FULL else rng.sample(others, min(len(others), 1)))):
        for args, kwargs in draw_samples(op, dtype, (10 if FULL else 3) if dtype == first else 1):
            if any(x.layout != torch.strided for x in tensors_in((args, kwargs))):
                continue
            if "cuda" in str(summary((args, kwargs))):  # where there is a GPU, some samples ask for a result on it
                continue
            for case in cases_of(op, args, kwargs, rng):
                count += 1
                if fault := case.fault(device):
                    faults.append(f"{case.form.__name__} {summary(case.args)} {summary(case.kwargs)}: {fault}")
    if faults:
        pytest.fail("\n".join(faults[:10]), pytrace=False)
    if not count:
        pytest.skip("the CPU takes none of its samples in these layouts")


# Tracing gives several of these other inner results on a device than on the CPU.
LAYERS = [op for op in OPS if op.name.startswith("nn.functional.") and torch.float32 in dtypes_of(op)]


@pytest.mark.parametrize("op", LAYERS if FULL else random.Random(0).sample(LAYERS, 8), ids=lambda op: op.full_name)
def test_a_compiled_layer_agrees_with_the_device(device, op):
    compiled = torch.compile(lambda *args, **kwargs: op.op(*args, **kwargs), backend="weft")
    (sample,) = draw_samples(op, torch.float32, 1)
    with Freedom() as freedom:
        functional(op, *sample)
    args, kwargs = tree_map_only(torch.Tensor, lambda x: twin_on(device, x), sample)
    got, want = results_and_gradients(compiled, args, kwargs), functional(op, args, kwargs)
    assert summary(got) == summary(want) and all(x.is_weft for x in tensors_in(got))
    if freedom.pinned is None:
        assert_same(tensors_in(got), [x.cpu() for x in tensors_in(want)], 1e-4)
