"""Races Weft against eager PyTorch and Inductor on whole models. Each has a process of its own, and they take turns.

Weft gets a model as it was written: under torch.compile, and as weft-device with no compile step. So does "eager".
The other two get images in channels_last, and an allocator that never gives memory back, which spares them page faults.
"""

import argparse
import contextlib
import statistics
from pathlib import Path

import timing
import worker
import workloads

NO_FALLBACKS = {"WEFT_FALLBACK": "error"}
PEERS = {"eager": {}, "eager-channels-last": worker.KEEPS_MEMORY, "inductor": worker.KEEPS_MEMORY}
TURN_SECONDS = 0.1

Entries = dict[str, tuple[str, dict[str, str]]]  # a contender and its settings, by the name to show


def race(workload: str, entries: Entries, rounds: int, seconds: float) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        turns = {
            name: stack.enter_context(worker.started(worker.Request(workload, who, seconds=TURN_SECONDS), settings))
            for name, (who, settings) in entries.items()
        }
        results = {name: outcomes[-1] for name, outcomes in timing.take_turns(turns, rounds, seconds).items()}
    print(f"\n{workload:22} {'step, ms':>9} {'first step, s':>14} {'memory, MB':>11}")
    for name, result in results.items():
        megabytes = result.peak_megabytes - result.megabytes_at_start
        print(f"  {name:20} {1e3 * result.warm_seconds:9.2f} {result.seconds[0]:14.1f} {megabytes:11}", flush=True)
    return {name: result.warm_seconds for name, result in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="the workloads whose names hold this")
    parser.add_argument("--no-inductor", action="store_true", help="leave out Inductor, which takes minutes to compile")
    parser.add_argument("--against", type=Path, help="race only another build: the folder that holds its torch_weft")
    parser.add_argument("--rounds", type=int, default=5, help="the fewest turns of each contender")
    parser.add_argument("--seconds", type=float, default=10, help="the least time to race each workload for")
    arguments = parser.parse_args()
    names = [name for name in workloads.WORKLOADS if arguments.only in name]
    if not names:
        parser.error(f"no workload holds {arguments.only!r}; there are {', '.join(workloads.WORKLOADS)}")

    entries: Entries = {"weft": ("weft", NO_FALLBACKS)}
    if arguments.against is None:
        entries |= {"weft-device": ("weft-device", NO_FALLBACKS)} | {who: (who, PEERS[who]) for who in PEERS}
        if arguments.no_inductor:
            del entries["inductor"]
    elif (arguments.against / "torch_weft").is_dir():
        entries["the other build"] = ("weft", NO_FALLBACKS | {"PYTHONPATH": str(arguments.against)})
    else:
        parser.error(f"got --against {arguments.against}, expected a folder that holds torch_weft")

    speed_ups: dict[str, list[float]] = {name: [] for name in entries if name.startswith("weft")}
    for name in names:
        times = race(name, entries, arguments.rounds, arguments.seconds)
        fastest = min(times.keys() - speed_ups.keys(), key=times.__getitem__)
        for who, ratios in speed_ups.items():
            peer = fastest if who == "weft" else "eager"
            ratios.append(times[peer] / times[who])
            print(f"  {who}: {ratios[-1]:.3f}x the speed of {peer}")
    print()
    for who, ratios in speed_ups.items():
        print(f"{who}: geometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
