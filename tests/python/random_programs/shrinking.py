"""Makes a failing program as small as it can."""

import dataclasses
import time
from collections.abc import Iterator

from .oracle import Oracle, failure_of
from .program import Program, dense_strides


def smaller_programs(program: Program) -> Iterator[Program]:
    change = dataclasses.replace
    if program.dynamic:
        yield change(program, dynamic=False)
    if len(program.threads) > 1:
        yield from (change(program, threads=(threads,)) for threads in program.threads)
    if program.mode != "infer":
        yield change(program, mode="infer")
    for end, line in enumerate(program.lines):
        if (line.name,) != program.outputs:
            yield change(program, lines=program.lines[: end + 1], outputs=(line.name,))
    for line in reversed(program.lines):
        if line.name not in program.outputs:
            rest = tuple(other for other in program.lines if other is not line)
            yield change(program, lines=rest, inputs=(*program.inputs, line.result))
    plain = [change(x, strides=tuple(dense_strides(x.sizes, range(len(x.sizes)))), offset=0) for x in program.inputs]
    if tuple(plain) != program.inputs:
        yield change(program, inputs=tuple(plain))


def shrink(program: Program, route: str, failure: str, seconds: float) -> tuple[Program, str]:
    deadline, progress = time.process_time() + seconds, True
    while progress:
        progress = False
        for candidate in map(Program.pruned, smaller_programs(program)):
            if time.process_time() > deadline:
                break
            try:
                found = failure_of(Oracle(candidate), route)
            except Exception:  # eager PyTorch refuses it
                continue
            if found and found.split(":")[0] == failure.split(":")[0]:
                program, failure, progress = candidate, found, True
                break
    return program, failure
