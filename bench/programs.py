"""Races real programs, with pretrained weights, against eager PyTorch, taking turns in one process.

The first results of each route must match eager's, and a fall-back is an error.
"""

import argparse
import functools
import os

import torch

import real_programs
import timing
import torch_weft

WARM_UP_RUNS = 2


def race(program: str, routes: list[str], rounds: int) -> None:
    torch.compiler.reset()
    works = {route: real_programs.start(program, route, pretrained=True) for route in ("eager", *routes)}
    results = {}

    def run(route: str) -> None:
        results[route] = works[route]()
        results[route][-1].cpu()

    runs = {route: functools.partial(run, route) for route in works}
    first_seconds = timing.best_times(runs, 1)
    for result in results.values():
        real_programs.assert_alike(result, results["eager"])
    timing.take_turns(runs, WARM_UP_RUNS - 1)
    best = timing.best_times(runs, rounds)
    for route, seconds in best.items():
        print(
            f"{program:10} {route:8} {1e3 * seconds:9.1f} {best['eager'] / seconds:8.2f}x {first_seconds[route]:9.1f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=real_programs.PROGRAMS, default=real_programs.PROGRAMS)
    parser.add_argument("--routes", nargs="+", choices=["compile", "device"], default=["compile", "device"])
    parser.add_argument("--rounds", type=int, default=3, help="the best of this many warm runs counts")
    arguments = parser.parse_args()
    os.environ["WEFT_FALLBACK"] = "error"
    if "device" in arguments.routes:
        torch_weft.device()
    print(f"{'':19} {'warm, ms':>9} {'speed-up':>9} {'first, s':>9}")
    for program in arguments.only:
        race(program, arguments.routes, arguments.rounds)


if __name__ == "__main__":
    main()
