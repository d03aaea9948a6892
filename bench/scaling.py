"""Shows how a training step's time, planning time and memory grow with ten times the batch or ten times the depth."""

import argparse
import contextlib
import dataclasses
import json
import statistics
import sys

import torch
from torchvision.models.resnet import BasicBlock

import timing
import workloads
from torch_weft._inspection.recording import Recording

CHANNELS = 64
IMAGE_SIZE = 56
WARM_STEPS = 15


@dataclasses.dataclass
class Costs:
    step_ms: float
    planning_ms: float
    megabytes: float


def serve(blocks: int, batch: int) -> None:
    """Answers each line of input with the costs of one more step, as JSON."""
    model = torch.nn.Sequential(*(BasicBlock(CHANNELS, CHANNELS) for _ in range(blocks)))
    images = torch.randn(batch, CHANNELS, IMAGE_SIZE, IMAGE_SIZE)
    compiled = torch.compile(model, backend="weft")
    before = workloads.peak_megabytes()

    def step() -> None:
        compiled(images).sum().backward()

    recording = Recording()
    with recording.watching():
        step()
    print("Warm", flush=True)
    for _ in sys.stdin:
        seconds = timing.seconds_for(step)
        costs = Costs(1e3 * seconds, 1e3 * recording.seconds_between_steps(), workloads.peak_megabytes() - before)
        print(json.dumps(dataclasses.asdict(costs)), flush=True)


def measure(cases: list[tuple[int, int]]) -> list[Costs]:
    with contextlib.ExitStack() as stack:
        turns = {}
        for blocks, batch in cases:
            command = [sys.executable, __file__, f"--blocks={blocks}", f"--batch={batch}", "--serve"]
            turns[blocks, batch] = stack.enter_context(timing.process(command))
        answers = timing.take_turns(turns, WARM_STEPS)
    each = [[Costs(**json.loads(line)) for line in lines] for lines in answers.values()]
    return [dataclasses.replace(steps[-1], step_ms=statistics.median(step.step_ms for step in steps)) for steps in each]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=4, help="residual blocks in the base case")
    parser.add_argument("--batch", type=int, default=16, help="images in the base case")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    blocks, batch = arguments.blocks, arguments.batch
    if arguments.serve:
        serve(blocks, batch)
        return

    print(f"{'blocks':>6} {'batch':>6} {'step, ms':>18} {'planning, ms':>18} {'memory, MB':>18}")
    cases = [(blocks, batch), (blocks, 10 * batch), (10 * blocks, batch)]
    results = [dataclasses.astuple(costs) for costs in measure(cases)]
    for (blocks, batch), costs in zip(cases, results, strict=True):
        cells = [f"{cost:10.1f} ({cost / base:4.1f}x)" for cost, base in zip(costs, results[0], strict=True)]
        print(f"{blocks:6} {batch:6}", *cells)


if __name__ == "__main__":
    main()
