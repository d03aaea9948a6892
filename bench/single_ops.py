"""Races single kernels through torch.compile(backend="weft") against eager PyTorch, taking turns in one process.

Times are the best seen, and Weft's include torch.compile's own cost for each call. "of peak" is the least time that
the machine's measured arithmetic or memory allows, over the time taken. Operations are counted as the plain algorithm
does them, so Winograd's can pass 100%. Bytes are those of the inputs and results, once each.
"""

import argparse
import ctypes
import os
import statistics
from collections.abc import Callable
from typing import Any

import torch

import peak
import single_op_cases
import timing

Call = Callable[[], list[torch.Tensor]]


def keep_freed_memory() -> None:
    """Spares eager PyTorch the page faults of fresh results, so that only the kernels race."""
    trim_threshold, mmap_max = -1, -4  # from glibc's malloc.h
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


def calls(case: single_op_cases.Case) -> tuple[Call, Call, int]:
    """Eager's call, Weft's, and the bytes that either must move."""
    torch.compiler.reset()
    compiled = torch.compile(case.function, backend="weft", fullgraph=True, dynamic=False)
    tangents = [torch.randn_like(case.function(*case.inputs))] if case.trains else []
    inputs = [tensor.requires_grad_(case.trains) for tensor in case.inputs]

    def call(function: Callable[..., Any]) -> list[torch.Tensor]:
        output = function(*inputs)
        return [output, *torch.autograd.grad(output, inputs, tangents)] if case.trains else [output]

    size = sum(tensor.nbytes for tensor in inputs + tangents + call(case.function))
    return lambda: call(case.function), lambda: call(compiled), size


def check(name: str, eager: Call, weft: Call) -> None:
    with_errors = [(float((got - wanted).detach().norm()), wanted) for got, wanted in zip(weft(), eager(), strict=True)]
    for error, wanted in with_errors:
        if not error <= 1e-4 * wanted.norm():
            raise SystemExit(f"{name}: Weft's result is {error:.3g} from eager's, whose norm is {wanted.norm():.3g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help="the kernels whose names hold one of these")
    parser.add_argument("--seconds", type=float, default=0.5, help="how long to race each kernel for")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--nchw", action="store_true", help="give both contiguous images, not channels_last ones")
    arguments = parser.parse_args()
    cases = single_op_cases.cases(torch.contiguous_format if arguments.nchw else torch.channels_last)
    names = [name for name in cases if any(part in name for part in arguments.only)]
    if not names:
        parser.error(f"no kernel's name holds any of {arguments.only}; there are:\n  " + "\n  ".join(cases))

    os.environ["WEFT_FALLBACK"] = "error"
    keep_freed_memory()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    machine = peak.measure(arguments.threads)
    width = max(map(len, names))
    print(f"{arguments.threads} threads, {machine}\n")
    print(f"{'':{width}} {'eager':>8} {'Weft':>8} {'speed':>6} {'Weft':>8} {'Weft':>6} {'eager':>8} {'Weft':>8}")
    print(f"{'':{width}} {'ms':>8} {'ms':>8} {'-up':>6} {'GFLOP/s':>8} {'GB/s':>6} {'of peak':>8} {'of peak':>8}")
    speed_ups = []
    for name in names:
        case = cases[name]()
        eager_call, weft_call, size = calls(case)
        check(name, eager_call, weft_call)
        eager, weft = timing.best_times(
            {"eager": eager_call, "weft": weft_call}, 3, arguments.seconds, calls=3
        ).values()
        speed_ups.append(eager / weft)
        (eager_share, limit), (weft_share, _) = (machine.share(t, case.flops, size) for t in (eager, weft))
        flops = f"{case.flops / weft / 1e9:.1f}" if case.flops else "-"
        print(
            f"{name:{width}} {1e3 * eager:8.3f} {1e3 * weft:8.3f} {speed_ups[-1]:5.2f}x {flops:>8}"
            f" {size / weft / 1e9:6.1f} {eager_share:8.0%} {weft_share:8.0%} {limit}",
            flush=True,
        )
    print(f"\ngeometric mean {statistics.geometric_mean(speed_ups):.2f}x, lowest {min(speed_ups):.2f}x")


if __name__ == "__main__":
    main()
