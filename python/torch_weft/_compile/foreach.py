"""Traces each `_foreach_` op as its op on one tensor after another, which the engine then fuses."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._compat import OpOverload, formal_arguments, is_mutable
from .._nodes import aten
from .._ops import aten_overloads

_SAME_NAME = (
    "abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac lerp lgamma log "
    "log10 log1p log2 max mm mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc"
)
_ON_ONE_TENSOR: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "zero": torch.zeros_like,
}


def _one_by_one(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
    count = next(len(argument) for argument in args if isinstance(argument, (list, tuple)))
    columns = [argument if isinstance(argument, (list, tuple)) else [argument] * count for argument in args]
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]


@functools.cache
def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    table: dict[OpOverload, Callable[..., Any]] = {}
    for name, function in _ON_ONE_TENSOR.items():
        for op in aten_overloads(f"_foreach_{name}"):
            packs_scalars = any(x.name == "scalars" and str(x.type) == "Tensor" for x in formal_arguments(op))
            if not is_mutable(op) and not packs_scalars:
                table[op] = functools.partial(_one_by_one, function)
    return table
