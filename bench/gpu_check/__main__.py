"""Builds Weft, tests it on each GPU and races it against PyTorch. It uses no network, and always writes its report."""

import argparse
import dataclasses
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from .build import EMULATOR, ROOT, Build, Need
from .context import Context
from .cores import time_cores
from .jobs import run_all
from .kernels import check_kernels
from .machine import Machine, examine
from .models import check_models, check_modes
from .race import RIVALS, race
from .report import Report


@dataclasses.dataclass
class Part:
    title: str
    run: Callable[[Context, float], None]
    needs: set[Need]


# The most informative first.
PARTS = {
    "kernels": Part("The libraries, each family of kernels, and every op", check_kernels, {"GPU", "C++ tests"}),
    "models": Part("Whole models against float64", check_models, {"GPU", "weft device"}),
    "modes": Part("Graph replay, bfloat16, TF32, side streams and dropout", check_modes, {"GPU", "weft device"}),
    "race": Part("Race", race, {"GPU", "weft device"}),
    "cores": Part("The CPU engine on 1 to 16 cores", time_cores, set()),
}
# The batch size of each. All of their routes lie on the GPU at once.
BATCHES = {"resnet18/train": 32, "distilgpt2/train": 8, "resnet50/infer": 32, "minilm/infer": 32}
OTHER_BATCH = 4

_DEFAULTS = {"workloads": list(BATCHES), "seconds": 570, "build": ROOT / "build/gpu-check"}
_DEFAULTS_OF_REHEARSAL = {
    "kind": "cuda",
    "workloads": ["small_resnet/train", "small_gpt2/train", "small_resnet/infer"],
    "seconds": 3000,
    "build": ROOT / "build/dev",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)}; by default all")
    parser.add_argument("--emulator", action="store_true", help="rehearse on the CUDA emulator, with small models")
    parser.add_argument("--library", type=Path, help="with --emulator, one to load in its place")
    parser.add_argument("--kind", choices=["cuda", "opencl"], help="check each device of this kind, even a CPU")
    parser.add_argument("--workloads", nargs="+", help="such as small_resnet/train")
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=RIVALS)
    parser.add_argument("--seconds", type=float, help="the limit for each part; the first one's includes the build")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many cores to use")
    parser.add_argument("--build", type=Path, help="a new or a configured folder")
    parser.add_argument("--report", type=Path, help="the folder to write to")
    parser.set_defaults(**_DEFAULTS_OF_REHEARSAL if parser.parse_args().emulator else _DEFAULTS)
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error(f"got {arguments.jobs} jobs, expected at least 1")
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"got the part {unknown[0]!r}, expected some of {', '.join(PARTS)}")
    if arguments.library and not arguments.emulator:
        parser.error("got --library, expected --emulator with it")
    if arguments.emulator:
        arguments.library = (arguments.library or arguments.build / EMULATOR).resolve()
    # Parts that are run one by one keep each other's reports.
    arguments.report = arguments.report or ROOT / "build/gpu-report" / "-".join(arguments.parts)
    return arguments


def check(arguments: argparse.Namespace, scratch: Path, report: Report) -> None:
    deadline = time.monotonic() + arguments.seconds
    parts = [PARTS[name] for name in arguments.parts or PARTS]
    needs = {need for part in parts for need in part.needs}
    build = Build(arguments.build.resolve(), scratch, arguments.library)
    report.heading("Build")
    for job in build.jobs(needs, arguments.jobs):
        run_all([job], 1, deadline)
        report.outcome(job.name, [job])
        if report.has_failed:
            return

    machine = Machine([], "cpu")
    if "GPU" in needs:
        report.heading("Devices")
        machine = examine(build, arguments.kind, deadline, report)
        if not machine.gpus:
            return
    batches = {name: BATCHES.get(name, OTHER_BATCH) for name in arguments.workloads}
    context = Context(build, machine, report, arguments.jobs, batches, arguments.rivals)
    for part in parts:
        report.heading(part.title)
        part.run(context, deadline)
        deadline = time.monotonic() + arguments.seconds


def main() -> bool:
    arguments = parse_arguments()
    report = Report("Rehearsal of the GPU check" if arguments.emulator else "GPU check", arguments.report)
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            check(arguments, Path(scratch), report)
    except KeyboardInterrupt:
        report.fail("it was interrupted")
    except Exception:
        report.fail(f"the check itself broke\n\n```text\n{traceback.format_exc()}```")
    report.end()
    print(f"See report.md and failures.txt in {report.folder}")
    return report.has_failed


if __name__ == "__main__":
    sys.exit(main())
