"""Runs many programs, goes on after a crash, and prints each failure shrunk: python -m random_programs --seed 1000"""

import argparse
import ctypes
import multiprocessing
import os
import sys
import warnings

import torch

from .families import generate
from .oracle import failure_of, is_refused_by_pytorch, oracle_for
from .shrinking import shrink

SHRINK_SECONDS = 10


class Tally(ctypes.Structure):
    """Shared with the process that runs the programs, which may crash."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("seed", "programs", "failures", "refused"))


def run_programs(options: argparse.Namespace, tally: Tally) -> None:
    while tally.seed < options.seed + options.count:
        torch.manual_seed(tally.seed)
        if (oracle := oracle_for(generate(tally.seed, options.largest))) is not None:
            tally.programs += 1
            for route in options.routes:
                if (failure := failure_of(oracle, route)) is None:
                    continue
                if is_refused_by_pytorch(oracle, route, failure):
                    tally.refused += 1
                    print(f"program {tally.seed} is refused, and fails under aot_eager: {failure[:150]!r}", flush=True)
                    continue
                tally.failures += 1
                small, failure = shrink(oracle.program, route, failure, SHRINK_SECONDS)
                print(f"\nFAILED program {tally.seed} by {route}: {failure}\n{small}\n", flush=True)
        tally.seed += 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the number of the first program")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--routes", nargs="+", choices=["device", "compile"], default=["device", "compile"])
    parser.add_argument("--largest", type=int, default=60_000, help="the most elements in the first input")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ.setdefault("WEFT_VERIFY", "strict")
    torch.set_num_threads(1)

    # The device is first used in the worker, since one that is inherited through a fork keeps to one thread.
    context = multiprocessing.get_context("fork")
    tally = context.RawValue(Tally, options.seed)
    while True:
        worker = context.Process(target=run_programs, args=(options, tally))
        worker.start()
        worker.join()
        if worker.exitcode == 0:
            break
        program = generate(tally.seed, options.largest)
        print(f"\nCRASHED program {tally.seed} with status {worker.exitcode}\n{program}\n", flush=True)
        tally.failures += 1
        tally.seed += 1
    print(f"{tally.programs} programs: {tally.failures} failures, {tally.refused} refused")
    return 1 if tally.failures else 0


if __name__ == "__main__":
    sys.exit(main())
