"""Compares a model under Weft with eager PyTorch, and finds the first op that differs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._compile.naming import Source
from .graphs import run_checked
from .quantization import QuantizationCost, quantization_cost
from .report import counted, printable
from .rounding import Mismatch, ceilings, distance, largest, mismatch, slacks, tolerance, widened
from .single_ops import DeviceOps, Difference, Findings
from .trial import Trial, watched


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """True if nothing differs."""

    difference: Difference | None
    # How many ops were compared, and the names of those that could not be.
    checked: int
    unchecked: tuple[str, ...]
    # The largest distance from eager's, for each output, gradient and updated tensor.
    errors: dict[str, float]
    _sizes: dict[str, float]
    quantization: QuantizationCost | None = None

    def __bool__(self) -> bool:
        return self.difference is None

    def __repr__(self) -> str:
        return "\n".join(map(printable, _describe(self.difference) if self.difference else self._summary()))

    def _summary(self) -> Iterator[str]:
        if self.checked:
            yield f"Weft agrees with eager PyTorch in {counted(self.checked, 'op')}."
        else:
            yield "Nothing differs, but Weft ran no op that could be compared."
        for prefix in ("output", "the gradient"):
            if names := [name for name in self.errors if name.startswith(prefix)]:
                name = max(names, key=self.errors.__getitem__)
                yield f"  {name}: off by up to {self.errors[name]:.2g}, with values up to {self._sizes[name]:.2g}"
        if self.quantization:
            yield from self.quantization.lines()
        if self.unchecked:
            yield f"Not compared: {'; '.join(self.unchecked)}."


def _describe(found: Difference) -> Iterator[str]:
    if found.op:
        yield f"The first op that differs is {found.op}, in the {'backward' if found.is_backward else 'forward'} pass."
        if str(found.source):
            yield f"  {found.source.with_code()}"
        yield f"  ({', '.join(found.operands)}) -> {found.result}"
    else:
        yield "Each op agrees with eager PyTorch, but a result differs."
        yield "The compiled model does other work, or the model magnifies rounding errors."
    yield f"  error {found.error:.3g}, allowed {found.allowed:.3g}: {found.details}"


@contextlib.contextmanager
def _judging_device_ops(findings: Findings) -> Iterator[None]:
    with torch.autograd.set_detect_anomaly(True, check_nan=False), DeviceOps(findings):
        yield


def _compare_results(trial: Trial, got: dict[str, torch.Tensor], findings: Findings) -> dict[str, float]:
    want = trial.eager()
    # A gradient that one route leaves undefined, the other may give as zeros.
    for mine, other in ((got, want), (want, got)):
        mine |= {name: torch.zeros_like(other[name]) for name in other if name not in mine and "gradient" in name}

    # Each output stands alone. The gradients are one result, and so are the updates.
    most: dict[str, float] = {}
    for kind in ("the gradient", "the new value"):
        most |= ceilings({name: tensor for name, tensor in want.items() if name.startswith(kind)}, "gradient" in kind)
    for name in want.keys() - most.keys():
        is_open = findings.has_ties and want[name].dtype == torch.int64  # it may hold a ranking's indices
        most |= {name: torch.inf} if is_open else ceilings({name: want[name]})

    def first_wrong(slack: dict[str, Any]) -> tuple[str, Mismatch] | None:
        for name in want | got:
            if name not in got or name not in want:
                return name, Mismatch(torch.inf, 0, f"only {'Weft' if name in got else 'eager PyTorch'} gives it")
            share = tolerance(want[name].dtype)
            if found := mismatch(got[name], [want[name]], share, slack.get(name, 0.0), most[name]):
                return name, found
        return None

    if not findings.difference and first_wrong({}) and (wrong := first_wrong(slacks(want, trial.eager))):
        name, found = wrong
        found = dataclasses.replace(found, details=f"in {name}, {found.details}")
        findings.report("", Source(), name.startswith("the gradient"), (), (want | got)[name], found)
    alike = [name for name in want if name in got and got[name].shape == want[name].shape]
    return {name: largest(distance(got[name], want[name])) for name in alike}


def check(model: Callable[..., Any], inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Comparison:
    findings = Findings()
    with contextlib.closing(Trial(model, inputs, keywords)) as trial:
        got = trial.compiled(watched(functools.partial(run_checked, findings)))
        if hasattr(torch, "weft") and not findings.difference:
            trial.eager(_judging_device_ops(findings), keep=False)
        errors = _compare_results(trial, got, findings)
        cost = quantization_cost(model, got, trial.eager)
    sizes = {name: largest(widened(got[name]).abs()) for name in errors}
    comparison = Comparison(
        findings.difference, findings.checked, tuple(sorted(findings.unchecked)), errors, sizes, cost
    )
    print(comparison)
    return comparison
