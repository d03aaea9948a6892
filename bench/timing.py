"""The one timing harness. Contenders take turns, so that a slow spell of the machine's falls on all of them."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

Name = TypeVar("Name")
Outcome = TypeVar("Outcome")

# Idle OpenMP threads spin for a while, which would slow the next process.
_SECONDS_TO_SETTLE = 0.03


def seconds_for(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def repeated(work: Callable[[], object], calls: int = 1, seconds: float = 0) -> list[float]:
    """The time of each call, for at least so many calls and so long."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < calls or time.perf_counter() < end:
        times.append(seconds_for(work))
    return times


def take_turns(
    turns: Mapping[Name, Callable[[], Outcome]], rounds: int, seconds: float = 0
) -> dict[Name, list[Outcome]]:
    """What each contender's turns gave, over at least so many rounds and so long."""
    outcomes: dict[Name, list[Outcome]] = {name: [] for name in turns}

    def one_round() -> None:
        for name, turn in turns.items():
            outcomes[name].append(turn())

    repeated(one_round, rounds, seconds)
    return outcomes


def best_times(
    works: Mapping[Name, Callable[[], object]], rounds: int, seconds: float = 0, calls: int = 1
) -> dict[Name, float]:
    """The quickest call of each, in one process. A turn has so many calls."""

    def turn_of(work: Callable[[], object]) -> Callable[[], float]:
        return lambda: min(repeated(work, calls))

    outcomes = take_turns({name: turn_of(work) for name, work in works.items()}, rounds, seconds)
    return {name: min(times) for name, times in outcomes.items()}


@contextlib.contextmanager
def process(command: Sequence[str], settings: Mapping[str, str] | None = None) -> Iterator[Callable[[], str]]:
    """A contender with threads, caches and peak memory of its own.

    It prints a line once it is warm, and then answers each line of input with a turn and a line. This gives the turn.
    """
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env={**os.environ, **(settings or {})}, stdin=pipe, stdout=pipe, text=True) as child:

        def answer() -> str:
            assert child.stdout is not None
            line: str = child.stdout.readline()
            if not line:
                raise SystemExit(f"{' '.join(command)} ended with status {child.wait()}")
            time.sleep(_SECONDS_TO_SETTLE)
            return line

        def turn() -> str:
            print(file=child.stdin, flush=True)
            return answer()

        answer()
        yield turn
