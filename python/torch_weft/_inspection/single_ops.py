"""Judges one op by what PyTorch's CPU kernel makes of the same operands."""

import dataclasses
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._compat import OpOverload, is_mutable, running_autograd_node, tree_map_only
from .._compile.naming import Source, frames_in, op_name, source_in
from .._journal import OpMode, written_by
from .._native import Trait
from .._nodes import aten, by_name, tensors_in
from .._ops import has_trait
from .._quantized import linear_by_definition
from .recording import describe_tensor
from .rounding import Mismatch, mismatch, slacks, tolerance, widened

# They read a storage, of which a copy of their operand has only a part.
_STRIDED = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)
_CEILING_TO_TOLERANCE = 16


@dataclasses.dataclass(frozen=True)
class Difference:
    # ATen's name, such as "tanh". It is empty if all ops agree and only a result of the model differs.
    op: str
    source: Source
    is_backward: bool
    operands: tuple[str, ...]
    result: str
    # Of the element that is furthest off.
    error: float
    allowed: float
    details: str


@dataclasses.dataclass
class Findings:
    difference: Difference | None = None
    checked: int = 0
    unchecked: set[str] = dataclasses.field(default_factory=set)
    # Whether a ranking put equal values in another order than PyTorch does.
    has_ties: bool = False

    def report(self, op: str, source: Source, is_backward: bool, operands: Any, result: Any, found: Mismatch) -> None:
        def described(values: Any) -> tuple[str, ...]:
            return tuple(describe_tensor(tensor.dtype, tensor.shape) for tensor in tensors_in(values))

        self.difference = Difference(
            op,
            source,
            is_backward,
            described(operands),
            ", ".join(described(result)),
            found.error,
            found.allowed,
            found.details,
        )

    def judge(self, op: OpOverload, args: Any, kwargs: dict[str, Any], got: Sequence[Any]) -> Mismatch | None:
        """`got` has the op's results and then the operands that it writes, or None for any that is not known."""
        if has_trait(op, Trait.UNINITIALISED):
            return None
        try:
            eager = _results(op, args, kwargs, got, lambda tensor: tensor) if is_repeatable(op, args, kwargs) else None
        except RuntimeError:  # PyTorch has no CPU kernel for it
            eager = None
        if eager is None:
            self.unchecked.add(op_name(op))
            return None
        self.checked += 1
        self.has_ties |= has_trait(op, Trait.RANKS) and 1 in eager and not torch.equal(got[1].cpu(), eager[1])
        return _first_mismatch(op, args, kwargs, got, eager)


def is_repeatable(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether `call_on_cpu` gives the same results for copies of its operands."""
    if op.overloadpacket in _STRIDED or has_trait(op, Trait.UNINITIALISED):
        return False
    is_seeded = torch.Tag.nondeterministic_seeded in op.tags
    return not is_seeded or op is aten.native_dropout.default or by_name(op, args, kwargs).get("dropout_p") == 0


def call_on_cpu(op: OpOverload, args: Any, kwargs: dict[str, Any], got: Sequence[Any]) -> Any:
    """Dropout takes the mask from `got`, since the generator has moved on."""
    if op is aten.native_dropout.default:
        x, p, train = args
        mask = (got[1] if len(got) > 1 and got[1] is not None else got[0] != 0).cpu()
        return x * mask * (1 if train is False else 1 / (1 - p) if p < 1 else 0), mask
    if op is torch.ops.weft.quantized_linear.default:  # whose kernel is Weft's own
        return linear_by_definition(*args)
    if op is aten.batch_norm_elemt.default:  # which the CPU lacks
        x, weight, bias, mean, scale = args[:5]
        rows = (x.movedim(1, -1) - mean) * scale * (1 if weight is None else weight) + (0 if bias is None else bias)
        return rows.movedim(-1, 1).to(x.dtype)
    return op(*args, **({**kwargs, "device": torch.device("cpu")} if kwargs.get("device") else kwargs))


def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous copy. Some of PyTorch's backward kernels take it for granted that what was saved is contiguous."""
    copy = tensor.detach().to("cpu", copy=True)
    return copy.contiguous() if copy.layout == torch.strided else copy


def flat(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (list, tuple)) else [result]


def _results(
    op: OpOverload,
    args: Any,
    kwargs: dict[str, Any],
    got: Sequence[Any],
    change: Callable[[torch.Tensor], torch.Tensor],
) -> dict[int, torch.Tensor]:
    args, kwargs = tree_map_only(torch.Tensor, lambda item: change(on_cpu(item)), (args, kwargs))
    results = [*flat(call_on_cpu(op, args, kwargs, got)), *written_by(op, args, kwargs)]
    pairs = enumerate(zip(results, got, strict=False))
    # A further result that is empty is one that PyTorch leaves undefined.
    return {
        index: want
        for index, (want, mine) in pairs
        if isinstance(want, torch.Tensor) and isinstance(mine, torch.Tensor) and (index == 0 or want.numel())
    }


def _in_float64(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float64) if tensor.is_floating_point() else tensor


def _term_sizes(
    op: OpOverload, args: Any, kwargs: dict[str, Any], got: Sequence[Any], eager: dict[int, torch.Tensor]
) -> dict[int, torch.Tensor]:
    """For each element of a result, the size of what it is made from. Nothing for ops where that is not known."""
    operands = tensors_in([*args, *kwargs.values()])
    if not all(tensor.layout == torch.strided and not tensor.is_nested for tensor in operands):
        return {}
    # On its operands' magnitudes such an op gives the size of each element's terms.
    if has_trait(op, Trait.MULTILINEAR) and all(tensor.is_floating_point() for tensor in operands):
        factors = {name: abs(kwargs[name]) for name in ("alpha", "beta") if name in kwargs}
        sums = _results(op, args, kwargs | factors, got, torch.abs)
        return {index: widened(terms).abs() for index, terms in sums.items()}
    if torch.Tag.pointwise in op.tags and not is_mutable(op):
        return {index: sum((widened(x).abs() for x in operands), widened(want).abs()) for index, want in eager.items()}
    return {}


def _first_mismatch(
    op: OpOverload, args: Any, kwargs: dict[str, Any], got: Sequence[Any], eager: dict[int, torch.Tensor]
) -> Mismatch | None:
    if has_trait(op, Trait.RANKS) and 1 in eager and args[0].dim():
        dim = by_name(op, args, kwargs)["dim"]
        chosen = [args[0].cpu().gather(dim, indices.cpu()) for indices in (got[1], eager.pop(1))]
        if found := mismatch(chosen[0], chosen[1:], 0):
            return found
    tensors = tensors_in([*args, *kwargs.values(), *eager.values()])
    share = max((tolerance(tensor.dtype) for tensor in tensors), default=0)
    # Underflow is no error.
    ceiling: dict[int, Any] = dict.fromkeys(eager, torch.inf) | {
        index: _CEILING_TO_TOLERANCE * (share * terms.nan_to_num(torch.inf, torch.inf) + torch.finfo(dtype).tiny)
        for index, terms in _term_sizes(op, args, kwargs, got, eager).items()
        if tolerance(dtype := eager[index].dtype)
    }
    if not any(mismatch(got[index], [want], share, 0.0, ceiling[index]) for index, want in eager.items()):
        return None

    widen = _in_float64
    try:
        exact = _results(op, args, kwargs, got, widen)
    except RuntimeError:  # an argument names the dtype
        widen, exact = (lambda tensor: tensor), eager
    is_pointwise = torch.Tag.pointwise in op.tags
    slack = slacks(
        exact,
        lambda noise: _results(op, args, kwargs, got, lambda tensor: noise.disturbed(widen(tensor), share)),
        by_element=is_pointwise,
    )
    if is_pointwise:  # such a slack is the element's own
        ceiling = {index: ceiling[index] + slack[index] for index in eager}
    mismatches = (
        mismatch(got[index], [want, exact[index]], share, slack[index], ceiling[index]) for index, want in eager.items()
    )
    return next(filter(None, mismatches), None)


class DeviceOps(OpMode):
    """Judges each op that the weft device runs eagerly."""

    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self._findings = findings

    def run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        is_on_device = any(tensor.device.type == "weft" for tensor in tensors_in([*args, *kwargs.values()]))
        if not is_on_device or op.is_view or torch.Tag.inplace_view in op.tags or self._findings.difference:
            return op(*args, **kwargs)
        old_args, old_kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), (args, kwargs))
        result = op(*args, **kwargs)
        if found := self._findings.judge(op, old_args, old_kwargs, [*flat(result), *written_by(op, args, kwargs)]):
            # In the backward pass, anomaly mode has kept where the forward op was called.
            node: Any = running_autograd_node()
            stack = traceback.format_stack() if node is None else node.metadata.get("traceback_", [])
            found = dataclasses.replace(found, details=f"{found.details}; the weft device ran it eagerly")
            self._findings.report(
                op_name(op), source_in(frames_in("".join(stack))), node is not None, args, result, found
            )
        return result
