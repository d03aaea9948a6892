"""Runs one workload under one contender, as a process of `timing.process`."""

import contextlib
import dataclasses
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator

import timing

WARM_UP_STEPS = 2
IS_WARM = "Warm, and waiting for its turn"
# An allocator that never gives memory back spares PyTorch page faults.
KEEPS_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}


@dataclasses.dataclass
class Request:
    workload: str
    contender: str
    # A turn has at least so many steps, and takes at least so long.
    steps: int = 1
    seconds: float = 0
    learning_rate: float = 1e-4
    shows_progress: bool = False
    batch: int | None = None
    device: str | None = None
    threads: int | None = None
    warm_up_steps: int = WARM_UP_STEPS

    def command(self) -> list[str]:
        return [sys.executable, __file__, json.dumps(dataclasses.asdict(self))]


@dataclasses.dataclass
class Result:
    """Of all the steps so far."""

    seconds: list[float]
    losses: list[float]
    megabytes_at_start: int
    peak_megabytes: int
    counters: dict[str, int]
    warm_up_steps: int

    @staticmethod
    def printed_in(output: str) -> "Result":
        return Result(**json.loads(next(line for line in output.splitlines() if line.startswith('{"seconds"'))))

    @property
    def warm_seconds(self) -> float:
        return statistics.median(self.seconds[self.warm_up_steps :])


@contextlib.contextmanager
def started(request: Request, settings: dict[str, str] | None = None) -> Iterator[Callable[[], Result]]:
    """Gives its turn, once it is warm. Inductor starts with an empty cache."""
    with (
        tempfile.TemporaryDirectory() as cache,
        timing.process(request.command(), {"TORCHINDUCTOR_CACHE_DIR": cache, **(settings or {})}) as turn,
    ):
        yield lambda: Result.printed_in(turn())


def _serve(request: Request) -> None:
    import torch

    import workloads

    if request.threads is not None:
        torch.set_num_threads(request.threads)
    workload = workloads.load(request.workload, request.batch)
    step = workloads.make_step(workload, request.contender, request.learning_rate, request.device)
    result = Result([], [], workloads.peak_megabytes(), 0, {}, request.warm_up_steps)

    def noted_step() -> None:
        output = step()
        if workload.model.training:
            result.losses.append(float(output))
        if request.shows_progress:
            print(f"  step {len(result.losses):2}  loss {result.losses[-1]:.4f}", file=sys.stderr)

    result.seconds += timing.repeated(noted_step, request.warm_up_steps)
    print(IS_WARM, flush=True)
    for _ in sys.stdin:
        result.seconds += timing.repeated(noted_step, request.steps, request.seconds)
        result.peak_megabytes = workloads.peak_megabytes()
        if request.contender.startswith("weft"):
            import torch_weft

            result.counters = torch_weft.stats()
        print(json.dumps(dataclasses.asdict(result)), flush=True)


if __name__ == "__main__":
    _serve(Request(**json.loads(sys.argv[1])))
