"""A job that checks dropout, alone and inside attention, whoever draws its masks.

Attention over values that are an identity matrix gives its own weights, and so shows which it dropped. With those
masks, float64 gives every result and gradient.
"""

import argparse
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F

import workloads

Tensor = torch.Tensor
Layers = Callable[..., tuple[Tensor, Tensor]]

_P = 0.25
_BATCH, _HEADS, _LENGTH = 2, 2, 64
# Enough for the last to replay CUDA graphs.
_STEPS = 6
_SHARE_OF_NORM = {torch.float32: 1e-4, torch.bfloat16: 2**-5}
_DEVIATIONS = 6
_NAMES = ("attention", "dropout", *(f"the gradient of {name}" for name in ("query", "key", "value", "dropout")))


def layers(query: Tensor, key: Tensor, value: Tensor, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Without a mask, attention is causal."""
    return F.scaled_dot_product_attention(query, key, value, mask, _P, is_causal=mask is None), F.dropout(x, _P)


def _results(run: Layers, operands: Sequence[Tensor], mask: Tensor | None, tangent: Tensor) -> list[Tensor]:
    leaves = [operand.detach().requires_grad_() for operand in operands]
    outputs = run(*leaves, mask)
    return [each.detach().cpu().double() for each in (*outputs, *torch.autograd.grad(outputs, leaves, [tangent] * 2))]


def _with_masks(kept_weights: Tensor, kept: Tensor) -> Layers:
    def run(query: Tensor, key: Tensor, value: Tensor, x: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        weights = (query @ key.mT / math.sqrt(query.shape[-1])).masked_fill(~visible, -math.inf).softmax(-1)
        return weights * kept_weights / (1 - _P) @ value, x * kept / (1 - _P)

    return run


def _faults_of_draws(name: str, kept: Tensor, drawn: Tensor) -> Iterator[str]:
    """`kept` has an axis of steps, of the batch and of heads. `drawn` says which of a head's places count."""
    kept, alike = kept[..., drawn], _P**2 + (1 - _P) ** 2
    trials = {"is kept": (kept, 1 - _P)}
    for axis, other in enumerate(("step", "sample", "head")):
        trials[f"is as in the next {other}"] = (~kept.diff(dim=axis), alike)
    for event, (outcomes, chance) in trials.items():
        share = float(outcomes.double().mean())
        if abs(share - chance) > _DEVIATIONS * math.sqrt(chance * (1 - chance) / outcomes.numel()):
            yield f"{share:.3f} of {name} {event}, expected {chance:.3f}"


def faults_of(run: Layers, device: torch.device, dtype: torch.dtype, is_causal: bool) -> Iterator[str]:
    torch.manual_seed(0)
    query, key, x, tangent = torch.randn(4, _BATCH, _HEADS, _LENGTH, _LENGTH).to(dtype)
    operands = [query, key, torch.eye(_LENGTH, dtype=dtype).expand_as(key).contiguous(), x.abs() + 1]
    everywhere = torch.ones(_LENGTH, _LENGTH, dtype=torch.bool)
    visible = everywhere.tril() if is_causal else everywhere & (torch.arange(_LENGTH) < _LENGTH - 9)
    mask = None if is_causal else visible.expand(_BATCH, 1, -1, -1).contiguous().to(device)
    on_device = ([operand.to(device) for operand in operands], mask, tangent.to(device))

    torch.manual_seed(1)
    steps = [_results(run, *on_device) for _ in range(_STEPS)]
    for step, got in enumerate(steps):
        exact = _with_masks(got[0] != 0, got[1] != 0)
        want = _results(exact, [operand.double() for operand in operands], visible, tangent.double())
        for name, ours, value in zip(_NAMES, got, want, strict=True):
            error, allowed = (ours - value).norm(), _SHARE_OF_NORM[dtype] * value.norm()
            if not error <= allowed:
                yield f"in step {step}, {name} is off by {error:.3g}, expected at most {allowed:.3g}"
    for index, drawn in enumerate((visible, everywhere)):
        yield from _faults_of_draws(_NAMES[index], torch.stack([got[index] != 0 for got in steps]), drawn)
    torch.manual_seed(1)
    if not all(map(torch.equal, _results(run, *on_device)[:2], steps[0][:2])):
        yield "the same seed gave other results"


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m gpu_check.dropout", description=__doc__)
    parser.add_argument("contender", choices=["weft", "weft-device"], help="compiled, or op by op")
    parser.add_argument("device", help="such as weft:0 or cuda:0")
    arguments = parser.parse_args()
    device, has_failed = workloads.device_named(arguments.device), False
    run = torch.compile(layers, backend="weft", fullgraph=True) if arguments.contender == "weft" else layers
    for dtype, is_causal in itertools.product(_SHARE_OF_NORM, (True, False)):
        lines = list(faults_of(run, device, dtype, is_causal))
        print(*(f"{dtype}, {'causal' if is_causal else 'masked'}: {line}" for line in lines or ["agrees"]), sep="\n")
        has_failed |= bool(lines)
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
