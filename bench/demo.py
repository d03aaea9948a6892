"""Trains torchvision's ResNet-18 on one random batch, under eager PyTorch and under Weft, and compares the two."""

import argparse
import math

import worker

BAR_WIDTH = 24


def bar(loss: float, largest: float) -> str:
    return ("#" * round(BAR_WIDTH * loss / largest) if math.isfinite(loss) else "").ljust(BAR_WIDTH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    steps = parser.parse_args().steps
    if steps <= worker.WARM_UP_STEPS:
        parser.error(f"got {steps} steps, expected more than the {worker.WARM_UP_STEPS} that warm up")

    def train(contender: str, title: str) -> worker.Result:
        print(title, flush=True)
        request = worker.Request(
            "resnet18/train", contender, steps - worker.WARM_UP_STEPS, learning_rate=3e-3, shows_progress=True
        )
        with worker.started(request) as turn:
            return turn()

    eager = train("eager", "Eager PyTorch")
    weft = train("weft", "Weft (the first step compiles the model)")

    largest = max(filter(math.isfinite, eager.losses + weft.losses))
    print(f"\nstep  {'eager loss':{BAR_WIDTH + 9}} Weft loss")
    for step, losses in enumerate(zip(eager.losses, weft.losses, strict=True), start=1):
        print(f"{step:4}  " + "  ".join(f"{loss:7.4f} {bar(loss, largest)}" for loss in losses).rstrip())
    print(f"\n{'':16}{'eager':>10}{'Weft':>10}")
    print(f"{'step, ms':16}{1e3 * eager.warm_seconds:10.0f}{1e3 * weft.warm_seconds:10.0f}")
    print(f"{'first step, s':16}{eager.seconds[0]:10.1f}{weft.seconds[0]:10.1f}")
    print(f"{'peak memory, MB':16}{eager.peak_megabytes:10}{weft.peak_megabytes:10}")
    print(f"\nspeed-up: {eager.warm_seconds / weft.warm_seconds:.2f}x")
    print("counters:", ", ".join(f"{name} {value}" for name, value in weft.counters.items()))


if __name__ == "__main__":
    main()
