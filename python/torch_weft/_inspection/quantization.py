"""What quantising has cost a model. Its float weights are gone, so the two roundings are measured apart."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._compat import tree_map_only, uncompiled
from .._quantized import QuantizedWeight
from .report import counted
from .rounding import widened


@dataclasses.dataclass(frozen=True)
class QuantizationCost:
    """Each figure is the norm of a change, over that of what changed."""

    # By each weight's name: its bits, and what rounding it changed.
    weights: dict[str, tuple[int, float | None]]
    # By each output's name: what rounding the activations changes.
    outputs: dict[str, float]

    def lines(self) -> Iterator[str]:
        for bits in sorted({bits for bits, _ in self.weights.values()}):
            own = {name: error for name, (each, error) in self.weights.items() if each == bits}
            known = {name: error for name, error in own.items() if error is not None}
            line = f"Quantised to int{bits}: {counted(len(own), 'weight')}"
            if known:
                worst = max(known, key=known.__getitem__)
                line += f", off by {sum(known.values()) / len(known):.2%} on average and {known[worst]:.2%} in {worst}"
            yield f"{line}."
        for name, error in self.outputs.items():
            yield f"  rounding the activations moves {name} by {error:.2%}"


class _InFloats(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attribute = getattr(func, "__name__", "") in ("__get__", "__set__")
        if not is_attribute:
            args, kwargs = tree_map_only(QuantizedWeight, QuantizedWeight.dequantized, (args, kwargs))
        return func(*args, **(kwargs or {}))


def quantization_cost(
    model: Any, got: dict[str, torch.Tensor], run: Callable[[contextlib.AbstractContextManager[Any]], dict[str, Any]]
) -> QuantizationCost | None:
    """`run` calls the model eagerly, within a context."""
    module = getattr(uncompiled(model), "__self__", uncompiled(model))
    named = module.named_parameters() if isinstance(module, torch.nn.Module) else ()
    weights = {name: (weight.bits, weight.error) for name, weight in named if isinstance(weight, QuantizedWeight)}
    if not weights:
        return None
    exact = {
        name: widened(x) for name, x in run(_InFloats()).items() if name.startswith("output") and x.is_floating_point()
    }
    pairs = {name: (widened(got[name]), x) for name, x in exact.items() if name in got and got[name].shape == x.shape}
    return QuantizationCost(weights, {name: float((a - b).norm() / b.norm()) for name, (a, b) in pairs.items()})
