"""Times ten element-wise ops on the weft device, one by one and compiled into one kernel. WEFT_DEVICES chooses it."""

import argparse
import sys
from collections.abc import Callable

import torch

import timing
import torch_weft
from torch_weft import _native

LEAST_SPEED_UP = 4

Chain = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def chain(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.maximum((((x * 1.5 + y).relu() - 0.25) * x).abs().neg() + 2, y) * y


def launches_of(route: Chain, x: torch.Tensor, y: torch.Tensor) -> int:
    before, _ = _native.launches_and_waits(0)
    route(x, y)
    return _native.launches_and_waits(0)[0] - before


def run_to_the_end(route: Chain, x: torch.Tensor, y: torch.Tensor) -> Callable[[], object]:
    def run() -> None:
        route(x, y)
        torch.accelerator.synchronize()

    return run


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=1 << 24, help="in each float32 operand")
    parser.add_argument("--rounds", type=int, default=9, help="the quickest counts")
    arguments = parser.parse_args()
    kind, description = _native.offered_devices()[0]
    if kind == "cpu":
        return "got the CPU engine as weft:0, expected a device that launches kernels; set WEFT_DEVICES=opencl"

    operands = torch.randn(2, arguments.elements).unbind()
    x, y = (operand.to(torch_weft.device()) for operand in operands)
    routes: dict[str, Chain] = {"one by one": chain, "compiled": torch.compile(chain, backend="weft", fullgraph=True)}
    for route in routes.values():
        torch.testing.assert_close(route(x, y).cpu(), chain(*operands))
    launches = [launches_of(route, x, y) for route in routes.values()]
    torch.accelerator.synchronize()
    works = {name: run_to_the_end(route, x, y) for name, route in routes.items()}
    apart, fused = seconds = timing.best_times(works, arguments.rounds).values()

    print(f"{description}\n{'':12} {'launches':>8} {'ms':>9}")
    for name, count, time in zip(routes, launches, seconds, strict=True):
        print(f"{name:12} {count:8} {1e3 * time:9.3f}")
    print(f"{apart / fused:.1f}x")
    if launches != [10, 1] or apart < LEAST_SPEED_UP * fused:
        return f"expected ten launches to become one, and at least {LEAST_SPEED_UP}x"
    return None


if __name__ == "__main__":
    sys.exit(main())
