"""Holds each op to PyTorch on the samples of PyTorch's own op database.

Every ATen call that a sample makes, forward or backward, is run again in Weft. One sample of some ops also goes through
torch.compile. WEFT_TEST_FULL=1 takes every dtype, more samples, and every op through torch.compile.
"""

import contextlib
import random
import re

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode

from support import FULL
from support.op_samples import draw_samples, dtypes_of, quick_seeding, results_and_gradients  # noqa: F401
from support.replay import Comparing, NotExpressibleError, has_free_values, op_name, run_node, summary
from torch_weft import _native
from torch_weft._compile.importer import DTYPES

pytestmark = pytest.mark.filterwarnings("ignore")

# The calls that PyTorch refuses although their result is plain, by a part of its message.
HARMLESS = (
    "up to 64 dims",  # Weft has no limit on the rank
    "non-zero size for non-batch dimensions",  # pooling no channels gives no channels
    "dimensions to have positive length",  # the same, as PyTorch 2.11 words it
    "but tensor has no dimensions",  # a 0-dim tensor has axis 0, as for most ops
    "empty_permuted",  # its layout argument is not read, since the planner chooses
)


# What may fall back in a compiled graph: these ops, which Weft lacks, and some ops on complex numbers.
LACKING = re.compile(
    r"_chunk_cat|_efficientzerotensor|_?linalg_(eig|eigvals|lstsq|ldl_\w+)|_unsafe_masked_index\w*|hash_tensor|"
    r"_linear_cross_entropy\w+"
)


def is_expected(name, reason, op):
    if reason == "Weft has no such op":
        return LACKING.fullmatch(name.split(".")[1])
    return "complex" in reason or op.name == "chalf"


def is_of_interest(op):
    """Leaves out the families that spend their time in ops that Weft lacks."""
    return not any(part in op.name for part in ("sparse.", "jiterator", "torch."))


OPS = [op for op in op_db if is_of_interest(op) and any(dtype in DTYPES for dtype in op.supported_dtypes("cpu"))]


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_each_call_agrees_with_pytorch(op):
    first, *others = dtypes_of(op)
    if not FULL:
        others = random.Random(op.full_name).sample(others, min(len(others), 1))
    mode = Comparing()
    for dtype in (first, *others):
        for args, kwargs in draw_samples(op, dtype, (40 if FULL else 5) if dtype == first else 3):
            with mode:
                results_and_gradients(op.op, args, kwargs)
    assert not mode.faults, "\n".join(mode.faults[:10])
    if not mode.compared:
        pytest.skip("its samples make no call that Weft has")


class Refusing(TorchDispatchMode):
    """Notes the calls that PyTorch refuses and Weft runs."""

    def __init__(self):
        super().__init__()
        self.accepted = []

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        try:
            return func(*args, **(kwargs or {}))
        except Exception as error:
            gives_one = [str(result.type) for result in func._schema.returns] == ["Tensor"]
            with contextlib.suppress(RuntimeError, IndexError, NotExpressibleError):
                run_node(func, args, kwargs or {}, None if gives_one else [True])
                self.accepted.append(f"{op_name(func)}{summary(args)}: {error}")
            raise


@pytest.mark.parametrize("op", [op for op in OPS if op.error_inputs_func], ids=lambda op: op.full_name)
def test_refuses_what_pytorch_refuses(op):
    mode = Refusing()
    for case in op.error_inputs_func(op, "cpu"):
        sample = case.sample_input
        with contextlib.suppress(case.error_type), mode:
            op.op(sample.input, *sample.args, **sample.kwargs)
    assert not [call for call in mode.accepted if not any(reason in call for reason in HARMLESS)]


class FreeValueWatch(TorchDispatchMode):
    has_seen_one = False

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        self.has_seen_one |= any(has_free_values(func, args, kwargs or {}, position) for position in (0, 1))
        return func(*args, **(kwargs or {}))


@pytest.mark.usefixtures("allow_fallbacks")
@pytest.mark.parametrize("op", OPS if FULL else random.Random(0).sample(OPS, 50), ids=lambda op: op.full_name)
def test_compiled_sample_agrees_with_pytorch(op, monkeypatch):
    def run(backend):
        torch._dynamo.reset()
        function = torch.compile(lambda *args, **kwargs: op.op(*args, **kwargs), backend=backend, dynamic=dynamic)
        torch.testing.assert_close(
            results_and_gradients(function, args, kwargs), want, rtol=1e-4, atol=1e-4, equal_nan=True
        )

    dynamic = random.Random(op.full_name).random() < 0.3
    samples = draw_samples(op, dtypes_of(op)[0], 1)
    if not samples:
        pytest.skip("it has no samples on the CPU")
    args, kwargs = samples[0]
    with FreeValueWatch() as watch:
        want = results_and_gradients(op.op, args, kwargs)
    if watch.has_seen_one:
        pytest.skip("PyTorch leaves its values open")
    fallbacks = []
    monkeypatch.setattr(_native, "announce_fallbacks", lambda found: fallbacks.extend(found) or [])
    try:
        run("weft")
    except Exception:
        try:
            run("aot_eager")
        except Exception:
            pytest.skip("PyTorch's own tracing gets it wrong")
        raise
    assert not [(name, reason) for name, reason in fallbacks if not is_expected(name, reason, op)]
