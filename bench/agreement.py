"""Holds one step of a model to float64, by how far eager PyTorch on the CPU is from it in the same precision."""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

Tensors = dict[str, Any]
Run = Callable[..., Any]
Route = Callable[[torch.nn.Module], Run]
Step = Callable[[torch.nn.Module, Run, torch.Tensor], tuple[Tensors, Tensors]]


@dataclasses.dataclass(frozen=True)
class Precision:
    # An error may be so many times eager's, or else such a share of a value or of a gradient.
    slack: float
    value_floor: float
    gradient_floor: float
    # What the factors of a product lose.
    rounded: Callable[[torch.Tensor], torch.Tensor] | None = None
    # Where eager is off by less than half, no slack goes past this share, so a gradient of zeros cannot pass.
    ceiling: float = math.inf


# A ReLU whose input rounds to the other side of zero moves gradients far more than it moves values.
FLOAT32 = Precision(20, 1e-4, 1e-2)
# Tensor cores may cut the last 13 bits off, where rounding would have no bias.
TF32 = Precision(3, 2**-8, 1e-2, lambda x: (x.view(torch.int32) & -(1 << 13)).view(torch.float32), 0.9)
BFLOAT16 = Precision(3, 2**-5, 2**-5, lambda x: x.bfloat16().float(), 0.9)


def values_and_gradients(model: torch.nn.Module, run: Run, x: torch.Tensor) -> tuple[Tensors, Tensors]:
    with torch.set_grad_enabled(model.training):
        output = run(x)
    logits: Any = getattr(output, "logits", output)
    if not model.training:
        return {"logits": logits}, {}
    logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)[..., 0].mean().backward()
    return {"logits": logits, **dict(model.named_buffers())}, {name: p.grad for name, p in model.named_parameters()}


def _round_products(model: torch.nn.Module, rounded: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Makes each layer that has a matrix or a filter round that, its input, its result and their gradients."""

    def both_ways(x: torch.Tensor) -> torch.Tensor:
        if x.is_floating_point():
            x = x + (rounded(x.detach()) - x.detach())
        if x.requires_grad:
            x.register_hook(rounded)
        return x

    for layer in model.modules():
        for weight in [each for each in layer.parameters(recurse=False) if each.dim() > 1][:1]:
            weight.detach().copy_(rounded(weight.detach()))
            layer.register_forward_pre_hook(lambda _, inputs: tuple(map(both_ways, inputs)))
            layer.register_forward_hook(lambda _, __, result: both_ways(result))


def _misses(got: Tensors, usual: Tensors, want: Tensors, precision: Precision, floor: float) -> list[str]:
    lines = []
    for name in want:
        value = want[name].double()
        size, eagers = value.norm(), (usual[name].double() - value).norm()
        ceiling = precision.ceiling * size if eagers < size / 2 else math.inf
        allowed = max(min(precision.slack * eagers, ceiling), floor * size, 1e-7)
        error = (got[name].cpu().double() - value).norm()
        if not error <= allowed:
            lines.append(f"{name} is off by {error:.3g}, expected at most {allowed:.3g}")
    return lines


def _wrong_values_and_gradients(
    model: torch.nn.Module, x: torch.Tensor, route: Route, device: torch.device | str, precision: Precision, step: Step
) -> tuple[list[str], list[str]]:
    eager, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    if precision.rounded is not None:
        _round_products(eager, precision.rounded)
    want = values_and_gradients(exact, exact, x.double() if x.is_floating_point() else x)
    usual = values_and_gradients(eager, eager, x)
    got = step(model.to(device), route(model), x.to(device))
    return (
        _misses(got[0], usual[0], want[0], precision, precision.value_floor),
        _misses(got[1], usual[1], want[1], precision, precision.gradient_floor),
    )


def disagreements(model: torch.nn.Module, x: torch.Tensor, route: Route) -> list[str]:
    """A line for each output, buffer or gradient that `route` gets wrong."""
    values, gradients = _wrong_values_and_gradients(model, x, route, "cpu", FLOAT32, values_and_gradients)
    return values + gradients


def lasting_disagreements(
    model: torch.nn.Module,
    x: torch.Tensor,
    route: Route,
    device: torch.device | str = "cpu",
    precision: Precision = FLOAT32,
    step: Step = values_and_gradients,
    most_inputs: int = 6,
) -> list[str]:
    """As above, on a device. While only gradients miss, it tries other images like `x`.

    One ReLU near its kink can move every gradient before it, which befalls eager too, on about one input in four. It
    cannot move a value, so a wrong value gets no second chance.
    """
    for _ in range(most_inputs):
        values, gradients = _wrong_values_and_gradients(copy.deepcopy(model), x, route, device, precision, step)
        if values or not gradients or not x.is_floating_point():
            break
        x = torch.randn_like(x)
    return values + gradients
