"""Runs one ATen call as a graph of one node, and compares the results with PyTorch's.

That takes under a millisecond, where torch.compile would take a good part of a second.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_weft import _native
from torch_weft._compile.importer import DTYPES
from torch_weft._nodes import by_name

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 1e-5, torch.float64: 1e-12}
TOLERANCES |= {torch.complex64: TOLERANCES[torch.float32], torch.complex128: TOLERANCES[torch.float64]}
PLACEMENT = (torch.device, torch.layout, torch.memory_format)
AWKWARD = torch.tensor([0.0, -0.0, 1, -1, 0.5, -2.5, 3, -3, 6, 1e-4, -30, 100, torch.inf, -torch.inf, torch.nan])

# The valid calls that Weft leaves to PyTorch, by a part of the message.
DECLINED = (
    "complex",  # docs/ops.md lists the ops that take them
    "a mask selects",  # the result's size depends on the data
    "number of repeats",
    "write to its running statistics",  # a graph is pure, and AOTAutograd uses the functional form
    "uint8 in fixed point",  # PyTorch's interpolation of bytes has its own rounding
    "hold only padding",  # the position of such a window's maximum has no meaning
    "weight has no channels",  # PyTorch's result has sizes that fit no rule
    "a sparse tensor",
)
# The ops whose float64 kernel in PyTorch is less exact than that.
INEXACT_IN_PYTORCH = (
    "hardsigmoid_backward",  # it multiplies by 1/6 rounded to float32
    "_upsample_inter_area2d",  # its weights are float32
    "polygamma",  # for n = 1 it has the series of float32; test_op_ranges.py holds Weft's to the zeta function
)
# What an op keeps for its own gradient. PyTorch leaves parts of these unwritten, and their sizes vary with its kernel.
PRIVATE_RESULTS = {"_embedding_bag": (1, 2, 3), "_embedding_bag_forward_only": (1, 2, 3), "_ctc_loss": (1,)}
# Vectors whose signs are free. test_linear_algebra.py holds them to their definitions.
SIGNED_VECTORS = {"_linalg_eigh": (1,), "_linalg_svd": (0, 2)}
COPIES = {"clone", "cat", "stack", "flip", "roll", "repeat", "where", "gather", "index", "index_select", "complex"}
# The ops that are not tried on awkward values, by a part of the name.
NEEDS_PLAIN_VALUES = (
    "convolution",  # an infinity meets the zeros of padding, and spreads as NaN
    "batch_norm",  # in norms and variances, the order of the terms decides between an infinity and NaN
    "layer_norm",
    "group_norm",
    "var_mean",
    "std_mean",
    "attention",  # it is given a log-sum-exp, which must belong to its other arguments
    "log_sigmoid_backward",  # likewise its buffer
    "soft_margin_loss_backward",  # PyTorch's exponential overflows, and gives NaN for a finite gradient
    "fractional_max_pool",  # PyTorch makes positions of its samples without a check, and crashes
    "grid_sampler",  # the same of its grid
    "_aa",  # here too the order or the number of the terms decides between an infinity and NaN
    "inter_area",
    "_trilinear",
    "dist_",  # PyTorch's maxima and comparisons pass over some NaN
    "_embedding_bag",
    "multilabel_margin",
    "mode.",  # PyTorch sorts NaN into no particular place
    "_segment_reduce_backward",  # it is given results, which must belong to its other arguments
    "_ctc_loss_backward",
    "polygamma",  # at poles and infinities PyTorch gives what its series happen to
    "zeta",
    "angle",  # that of -0 is 0 in PyTorch 2.11, and pi in 2.16 as in Weft
    "igamma",  # PyTorch passes over a NaN where the other operand is 0 or infinite
    "_fft_",  # an infinity meets exact zeros in some orders of the butterflies only
    # Libraries differ in how far a NaN spreads through a factorisation.
    *(f"linalg_{name}" for name in ("det", "slogdet", "inv", "lu", "solve", "qr", "householder", "eigh", "svd")),
    *(f"linalg_{name}" for name in ("pinv", "polar", "matrix_sqrth")),
    "cholesky",
    "triangular_solve",
    "geqrf",
    "ormqr",
    "_to_copy",  # C++ leaves open which integer a float out of range becomes
)


class NotExpressibleError(Exception):
    pass


def op_name(func):
    return str(func).removeprefix("aten.").removesuffix(".default")


def in_schema_order(func, args, kwargs):
    return list(by_name(func, args, kwargs).values())


def run_node(func, args, kwargs, expected=None):
    """Weft's results. Of an op with several, those where the list `expected` does not hold None."""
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
    if func in (torch.ops.aten._linalg_det.default, torch.ops.aten._linalg_slogdet.default):
        values.append(args[0].is_contiguous())  # PyTorch then factorises the transpose
    node = graph.add_node(op_name(func), convert(values))

    def taken_apart(value, like):
        if not isinstance(like, (list, tuple)):
            return [value]
        present = [(i, item) for i, item in enumerate(like) if item is not None]
        return [leaf for i, item in present for leaf in taken_apart(graph.add_node("getitem", [value, i]), item)]

    outputs = taken_apart(node, expected)
    for output in outputs:
        graph.add_output(output)
    count = len(slots)
    slots += [None] * len(outputs)
    segment = _native.Segment(graph, range(count), range(count, len(slots)), torch.empty)
    segment.run(slots, _native.Slots([]), 0, None)
    return slots[count:]


def is_close(got, want, tolerance, may_cancel=True):
    """Where terms may cancel, errors are measured against the largest result."""
    if not tolerance:
        return torch.equal(got, want)
    if got.is_complex():  # which parts of a result that is not finite are NaN differs between PyTorch's own loops
        got, want = (torch.view_as_real(torch.where(x.isfinite(), x, torch.nan)) for x in (got, want))
        sizes = want.nan_to_num().abs().amax(-1, keepdim=True).clamp(min=1)
        return is_close(got, want, tolerance) if may_cancel else is_close(got / sizes, want / sizes, tolerance, False)
    if torch.allclose(got, want, rtol=tolerance, atol=tolerance, equal_nan=True):
        return True
    if not may_cancel:
        return False
    scale = max(float(want.detach().nan_to_num(0, 0, 0).abs().max()), 1)
    return torch.allclose(got.double(), want.double(), rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def only_moves(func):
    """Whether its result's elements are its operands', as they are."""
    name = op_name(func).partition(".")[0]
    return func.is_view or name in COPIES or name.endswith("_copy")


def bits_of(z):
    return torch.view_as_real(z.resolve_conj()).double().view(torch.int64)


def in_float64(func, args, kwargs):
    def widest(dtype):
        return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype

    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(widest(x.dtype)), (args, kwargs))
    args, kwargs = tree_map_only(torch.dtype, widest, (args, kwargs))
    return tensors(func(*args, **kwargs))


def tensors(results):
    return [leaf for leaf in tree_leaves(results) if leaf is not None]


def has_free_values(func, args, kwargs, position):
    """Whether PyTorch leaves the values of this result open."""
    name, values = op_name(func), in_schema_order(func, args, kwargs)
    if name == "topk" and not values[4]:
        return True
    if name in ("topk", "kthvalue", "sort", "mode", "nanmedian.dim") and position == 1:  # the order of ties
        return args[0].unique().numel() < args[0].numel()
    if name in SIGNED_VECTORS:
        return position in SIGNED_VECTORS[name]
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
    if func is torch.ops.aten._conj.default:  # its result is only marked, which a dispatch mode's ops do not see
        expected = torch.conj_physical(args[0])
    for position, (got, want) in enumerate(zip(results, tensors(expected), strict=True)):
        if position in PRIVATE_RESULTS.get(op_name(func), ()):
            continue
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"result {position} is {summary(got)}, expected {summary(want)}"
        tolerance = TOLERANCES.get(want.dtype, 0)
        if want.is_complex() and only_moves(func):
            got, want, tolerance = *map(bits_of, (got, want)), 0
        if op_name(func) in INEXACT_IN_PYTORCH:
            tolerance = max(tolerance, TOLERANCES[torch.float32])
        may_cancel = torch.Tag.pointwise not in func.tags or "polynomial" in op_name(func)
        if is_close(got, want, tolerance, may_cancel) or has_free_values(func, args, kwargs, position):
            continue
        # Where PyTorch rounds on the way and Weft does not, the more exact result decides.
        exact = in_float64(func, args, kwargs)[position].to(want.dtype) if tolerance else want
        if not is_close(got, exact, tolerance, may_cancel):
            wrong = ~torch.isclose(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
            return f"result {position} has {got[wrong][:4].tolist()}, expected {want[wrong][:4].tolist()}"
    return None


def summary(value):
    return tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}".removeprefix("torch."), value)


def with_awkward_values(x):
    """Has gaps, which keeps PyTorch from its vector loops: some treat NaN otherwise than its plain ones do."""
    if not x.is_floating_point() or x.layout != torch.strided:
        return x
    awkward = AWKWARD[torch.randint(len(AWKWARD), x.shape)].to(x.dtype)
    return torch.where(torch.rand(x.shape) < 0.3, awkward, x).unsqueeze(-1).repeat_interleave(2, -1)[..., 0]


def takes_awkward_values(func):
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    return not (func.is_view or is_random or any(part in str(func) for part in NEEDS_PLAIN_VALUES))


class Comparing(TorchDispatchMode):
    """Runs each call that Weft has a second time, in Weft, and a third with kinks, infinities and NaN mixed in."""

    def __init__(self):
        super().__init__()
        self.compared = 0
        self.faults = []

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        expected = func(*args, **kwargs)
        if _native.has_op(op_name(func)):
            self.compare(func, args, kwargs, expected)
            if takes_awkward_values(func):
                self.compare_or_refuse(func, tree_map_only(torch.Tensor, with_awkward_values, args), kwargs, expected)
        return expected

    def compare_or_refuse(self, func, args, kwargs, like):
        try:
            expected = func(*args, **kwargs)
        except RuntimeError as error:
            if "contiguous" in str(error):  # it is the gaps that it refuses
                return
            with contextlib.suppress(RuntimeError):
                run_node(func, args, kwargs, like)
                self.faults.append(f"{op_name(func)}{summary(args)} took values that PyTorch refuses: {error}")
        else:
            self.compare(func, args, kwargs, expected)

    def compare(self, func, args, kwargs, expected):
        if all(x.layout == torch.strided and x.dtype in DTYPES for x in tensors(expected) if torch.is_tensor(x)):
            self.compared += 1
            if fault := disagreement(func, args, kwargs, expected):
                self.faults.append(f"{op_name(func)}{summary(args)} {summary(kwargs)}: {fault}")
