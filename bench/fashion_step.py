"""Times the Fashion-MNIST example's training step beside the same network in eager PyTorch."""

import argparse
import statistics
import subprocess
from collections.abc import Callable

import torch
from torch import nn

import timing
from peak import BUILD


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
    )


def network() -> nn.Module:
    pool = nn.MaxPool2d(2)
    return nn.Sequential(block(1, 16), pool, block(16, 32), pool, block(32, 64), nn.Flatten(), nn.Linear(3136, 10))


def eager_step(layout: torch.memory_format, batch: int, steps: int) -> float:
    model = network().to(memory_format=layout)  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)
    images = torch.randint(256, (batch, 1, 28, 28), dtype=torch.uint8)
    labels = torch.randint(10, (batch,))

    def step() -> None:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images / 255), labels).backward()
        optimiser.step()

    return statistics.median(timing.repeated(step, steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    subprocess.run(["cmake", "--build", BUILD, "--target", "weft_fashion_step"], check=True, stdout=subprocess.DEVNULL)

    def run_weft(steps: int) -> list[str]:
        return subprocess.check_output(
            [BUILD / "bench/weft_fashion_step", str(options.threads), str(steps)], text=True
        ).split()

    batch, parameters = map(int, run_weft(1)[1:])
    if parameters != sum(parameter.numel() for parameter in network().parameters()):
        raise SystemExit("This network is no longer the one in examples/fashion_mnist.h.")
    turns: dict[str, Callable[[], float]] = {
        "Weft": lambda: float(run_weft(options.steps)[0]),
        "eager": lambda: eager_step(torch.contiguous_format, batch, options.steps),
        "eager channels_last": lambda: eager_step(torch.channels_last, batch, options.steps),
    }
    times = timing.take_turns(turns, options.rounds)

    medians = {name: statistics.median(rounds) for name, rounds in times.items()}
    for name, median in medians.items():
        print(f"{name:20} {median * 1e3:7.2f} ms a step, {median / medians['Weft']:.2f} times Weft's")


if __name__ == "__main__":
    main()
