"""Holds one step of a model to float64, by how far eager PyTorch's own float32 on the CPU is from it."""

import argparse
import copy
import sys
from collections.abc import Callable
from typing import Any

import torch

import torch_weft
import workloads

Tensors = dict[str, Any]


def _values_and_gradients(model: torch.nn.Module, run: Callable[..., Any], x: torch.Tensor) -> tuple[Tensors, Tensors]:
    with torch.set_grad_enabled(model.training):
        output = run(x)
    logits = getattr(output, "logits", output)
    if not model.training:
        return {"logits": logits}, {}
    logits.log_softmax(-1)[..., 0].mean().backward()
    return {"logits": logits, **dict(model.named_buffers())}, {name: p.grad for name, p in model.named_parameters()}


def disagreements(
    model: torch.nn.Module,
    x: torch.Tensor,
    route: Callable[[torch.nn.Module], Callable[..., Any]],
    device: torch.device | str = "cpu",
) -> list[str]:
    """A line for each output, buffer or gradient that `route` gets wrong on the device."""
    eager, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    want = _values_and_gradients(exact, exact, x.double() if x.is_floating_point() else x)
    usual = _values_and_gradients(eager, eager, x)
    got = _values_and_gradients(model.to(device), route(model), x.to(device))
    lines = []
    # A ReLU whose input rounds to the other side of zero moves gradients far more than it moves values.
    for ours, theirs, truth, floor in zip(got, usual, want, (1e-4, 1e-2), strict=True):
        for name in truth:
            value = truth[name].double()
            allowed = max(20 * (theirs[name].double() - value).norm(), floor * value.norm(), 1e-7)
            error = (ours[name].cpu().double() - value).norm()
            if not error <= allowed:
                lines.append(f"{name} is off by {error:.3g}, expected at most {allowed:.3g}")
    return lines


def lasting_disagreements(
    model: torch.nn.Module,
    x: torch.Tensor,
    route: Callable[[torch.nn.Module], Callable[..., Any]],
    device: torch.device | str = "cpu",
) -> list[str]:
    """As above, but it tries other images like `x`, since one ReLU near its kink can move every gradient before it.

    That befalls eager too, on about one input in four. A fault in a plan shows on every input of these sizes.
    """
    for _ in range(6 if x.is_floating_point() else 1):
        if not (lines := disagreements(copy.deepcopy(model), x, route, device)):
            break
        x = torch.randn_like(x) if x.is_floating_point() else x
    return lines


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", help="such as resnet18/train")
    parser.add_argument("contender", choices=["weft", "weft-device"], help="compiled, or op by op")
    parser.add_argument("device", help="such as weft:0 or cuda:0")
    arguments = parser.parse_args()
    device = workloads.device_named(arguments.device)
    torch.backends.cudnn.allow_tf32 = False
    workload = workloads.load(arguments.workload, batch=4)
    for module in workload.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0  # the runs that are compared would each draw their own masks
    lines = lasting_disagreements(
        workload.model, workload.inputs, lambda model: workloads.as_run_by(arguments.contender, model), device
    )
    if torch_weft.stats()["plans_built"] == 0:
        lines.append("Weft ran none of it")
    return "\n".join(lines) or None


if __name__ == "__main__":
    sys.exit(main())
