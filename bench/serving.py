"""Times `torch_weft.optimize` in each format beside eager PyTorch, and measures how far each is from float32.

Each contender has a process of its own, and they take turns.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import timing
import torch_weft
import workloads
from serving_jobs import JOBS

# The first gives the results that the others are held to.
CONTENDERS = ["eager/float32", "eager/bfloat16", "weft/float32", "weft/bfloat16", "weft/int8", "weft/int4"]
ROUNDS = 3


def serve(name: str, contender: str, reference: Path) -> None:
    """As a process of `timing.process`. It answers its last turn with the accuracy, which takes memory of its own."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    who, form = contender.split("/")
    job = JOBS[name](torch.bfloat16 if form == "bfloat16" else torch.float32)
    if who == "weft":
        torch_weft.optimize(job.model, freeze=True, quantize=form if form.startswith("int") else None)
    first = timing.seconds_for(job.rates)
    print(flush=True)
    for _, _ in zip(range(ROUNDS), sys.stdin, strict=False):
        print(json.dumps(job.rates()), flush=True)
    sys.stdin.readline()
    figures: dict[str, float] = {"first turn, s": first, "peak MB": workloads.peak_megabytes()}
    figures["plans"] = torch_weft.stats()["plans_built"]
    if contender == CONTENDERS[0]:
        torch.save(job.result(), reference)
    print(json.dumps(figures | {"harm": job.harm(job.result(), torch.load(reference))}), flush=True)


def race(name: str) -> None:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        turns: dict[str, Callable[[], str]] = {}
        for contender in CONTENDERS:
            command = [sys.executable, __file__, "--serve", name, contender, f"{folder}/reference.pt"]
            turns[contender] = stack.enter_context(timing.process(command, {"WEFT_FALLBACK": "error"}))
        rows: dict[str, dict[str, Any]] = {}
        for contender, lines in timing.take_turns(turns, ROUNDS).items():
            rates = list(map(json.loads, lines))
            rows[contender] = {f"{unit}/s": max(each[unit] for each in rates) for unit in rates[0]}
            rows[contender] |= json.loads(turns[contender]())
    print(f"\n{name:16}", *(f"{column:>16}" for column in rows[CONTENDERS[0]]))
    for contender, row in rows.items():
        print(f"{contender:16}", *(f"{figure:16.4g}" for figure in row.values()), flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=JOBS)
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        name, contender, reference = arguments.serve
        serve(name, contender, Path(reference))
    else:
        for name in [arguments.only] if arguments.only else JOBS:
            race(name)


if __name__ == "__main__":
    main()
