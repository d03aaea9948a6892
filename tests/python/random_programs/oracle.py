"""Judges the results of a route."""

import dataclasses
import math

import torch
from torch import Tensor

from torch_weft import _native

from .program import Program
from .runner import Results, Runner, root_mean_square


def distances(got: Tensor, want: Tensor) -> tuple[float, float]:
    """The largest error and the root mean square one, where `want` is finite."""
    error = (got.double() - want.double()).abs().nan_to_num(math.inf, math.inf).masked_fill(~want.isfinite(), 0)
    return float(error.max()), root_mean_square(error)


class Oracle:
    """Eager PyTorch; then, only where that differs, float64 and an estimate of what rounding can do."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.eager = Runner(program, "eager")()
        self.exact: Results = {}
        self.noisy: list[Results] = []
        dtypes = [x.dtype for x in (*program.inputs, *(line.result for line in program.lines))]
        coarsest = max((torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point), default=0)
        self.tolerance = coarsest * (4 if coarsest > 1e-4 else 256)

    def difference(self, results: Results) -> str | None:
        for name, want in self.eager.items():
            got = results.get(name, torch.zeros_like(want) if "gradient" in name else None)
            if got is None or (got.dtype, got.shape) != (want.dtype, want.shape):
                return f"type: {name} is {got if got is None else (got.dtype, got.shape)}, not {want.dtype, want.shape}"
            if not torch.equal(got, want) and (problem := self._wrong(name, got)):
                return f"value: {name} {problem}"
        return None

    def _wrong(self, name: str, got: Tensor) -> str | None:
        want = self.eager[name]
        finite = want.double().nan_to_num(0, 0, 0)
        scales = float(finite.abs().max()), root_mean_square(finite)
        allowed = [self.tolerance * scale * want.is_floating_point() for scale in scales]
        if all(error <= most for error, most in zip(distances(got, want), allowed, strict=True)):
            return None
        self.exact = self.exact or Runner(self.program, "float64")()
        errors = distances(got, self.exact[name])
        for trial in range(5):
            if trial > len(self.noisy):
                self.noisy.append(Runner(self.program, "noisy")())
            moved = distances((self.noisy[trial - 1] if trial else self.eager)[name], self.exact[name])
            allowed = [max(most, 6 * noise) for most, noise in zip(allowed, moved, strict=True)]
            if all(error <= most for error, most in zip(errors, allowed, strict=True)):
                return None
        return f"is off by {errors[0]:.3g} (rms {errors[1]:.3g}), allowed {allowed[0]:.3g} (rms {allowed[1]:.3g})"


def failure_of(oracle: Oracle, route: str) -> str | None:
    """What went wrong, with its kind before a colon."""
    usual_caches = _native.assume_cache_sizes(32 << 10, oracle.program.l2_kb << 10, oracle.program.l2_kb << 14)
    try:
        runner = Runner(oracle.program, route)
        runs = [(threads, runner(threads)) for threads in oracle.program.threads]
        again = runner(runs[-1][0])
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip()[:400]}"
    finally:
        _native.assume_cache_sizes(*usual_caches)
    for threads, results in runs:
        if difference := oracle.difference(results):
            return f"{difference}, with {threads} threads"
    for name, value in runs[-1][1].items():
        if not torch.equal(value, again[name]) and not torch.allclose(value, again[name], 0, 0, equal_nan=True):
            return f"repeat: {name} differs between two equal calls"
    return None


def oracle_for(program: Program) -> Oracle | None:
    """Autograd refuses some writes, which inference can still test."""
    for candidate in (program, dataclasses.replace(program, mode="infer")):
        try:
            return Oracle(candidate)
        except RuntimeError:
            continue
    return None


def is_refused_by_pytorch(oracle: Oracle, route: str, failure: str) -> bool:
    """Whether Weft raised for a program that PyTorch's own tracing gets wrong too. A wrong value has no such excuse."""
    is_error = not failure.startswith(("type:", "value:", "repeat:"))
    return route == "compile" and is_error and failure_of(oracle, "aot_eager") is not None
