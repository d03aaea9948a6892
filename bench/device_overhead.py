"""Times small ops from Python, with their plans cached, on the weft device and on PyTorch's CPU."""

import argparse
import timeit
from collections.abc import Callable

import torch

import timing
import torch_weft

STATEMENTS = ("x + y", "x * 0.5", "x.relu()", "x.tanh()", "x.add_(y, alpha=0.5)", "x.t() * y", "x.sum()", "x @ y")
CALLS = 2000


def calls_of(statement: str, device: torch.device, size: int) -> Callable[[], object]:
    x, y = (torch.randn(size, size, device=device) for _ in range(2))
    loop = timeit.Timer(statement, globals={"x": x, "y": y})  # it compiles the statement into a loop with no call

    def calls() -> None:
        loop.timeit(CALLS)
        torch.accelerator.synchronize()

    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=8, help="the side of the square float32 operands")
    parser.add_argument("--rounds", type=int, default=25, help=f"of {CALLS} calls each; the quickest counts")
    arguments = parser.parse_args()
    devices = (torch.device("cpu"), torch_weft.device())

    print(f"{torch.weft.get_device_name()}; PyTorch {torch.__version__}")  # type: ignore[attr-defined]
    print(f"{'':22} {'CPU, us':>8} {'weft, us':>9} {'ratio':>6}")
    for statement in STATEMENTS:
        works = {device.type: calls_of(statement, device, arguments.size) for device in devices}
        cpu, weft = (1e6 * seconds / CALLS for seconds in timing.best_times(works, arguments.rounds).values())
        print(f"{statement:22} {cpu:8.2f} {weft:9.2f} {weft / cpu:6.2f}")


if __name__ == "__main__":
    main()
