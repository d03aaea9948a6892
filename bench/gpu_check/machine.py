"""The GPUs that Weft finds, the routes that lead to each, and the device that PyTorch has to race them with."""

import dataclasses
import re
import sys

from .build import Build
from .jobs import run_all
from .report import Report

_ASK_PYTORCH = "import torch; print('PyTorch races on', torch.accelerator.current_accelerator(True) or 'cpu')"


@dataclasses.dataclass(frozen=True)
class Route:
    contender: str  # as bench/workloads.py names it
    device: str
    kind: str | None = None  # for WEFT_DEVICES; PyTorch's own routes have none

    def __str__(self) -> str:
        if self.kind is None:
            return self.contender
        return f"{self.kind}, {'compiled' if self.contender == 'weft' else 'op by op'} on {self.device}"

    def settings(self) -> dict[str, str]:
        return {"WEFT_DEVICES": self.kind} if self.kind else {}


@dataclasses.dataclass(frozen=True)
class Gpu:
    kind: str
    index: int
    holds_pytorchs_tensors: bool = False

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}"

    def routes(self) -> list[Route]:
        routes = [Route(contender, f"weft:{self.index}", self.kind) for contender in ("weft", "weft-device")]
        return [Route("weft", str(self), self.kind), *routes] if self.holds_pytorchs_tensors else routes


@dataclasses.dataclass
class Machine:
    gpus: list[Gpu]
    pytorch_device: str

    def first_of(self, kind: str) -> Gpu | None:
        return next((gpu for gpu in self.gpus if gpu.kind == kind), None)


def examine(build: Build, kind: str | None, deadline: float, report: Report) -> Machine:
    """Without `kind`, it looks for CUDA's devices, and for those of OpenCL's that are GPUs."""
    requests = {name: f"{name},cpu" for name in ([kind] if kind else ["cuda", "opencl"])}
    listings = {
        name: build.job(f"list {name}", [sys.executable, "-m", "torch_weft"], WEFT_DEVICES=request)
        for name, request in requests.items()
    }
    pytorch = build.job("ask PyTorch", [sys.executable, "-c", _ASK_PYTORCH])
    jobs = [*listings.values(), pytorch]
    if not run_all(jobs, len(jobs), deadline):
        report.outcome("looking for devices", jobs)
        return Machine([], "cpu")
    (rival,) = ["cpu"] if build.is_emulated else re.findall(r"^PyTorch races on (\w+)", pytorch.output(), re.M)
    gpus, lines = [], []
    for name, listing in listings.items():
        mark = r".*\(OpenCL GPU, " if name == "opencl" and not kind else ""
        indices = re.findall(rf"^weft:(\d+)  {name}  {mark}", listing.output(), re.M)
        gpus += [Gpu(name, int(index), name == rival) for index in indices]
        lines += re.findall(rf"^(?:torch-weft |weft:\d+  {name}  |Not offered: {name}:).*", listing.output(), re.M)
    report.say(*(f"- {line}" for line in dict.fromkeys(lines)), f"- PyTorch races on {rival}")
    if not gpus:
        report.fail(f"there is no {kind or 'GPU'} device to check")
    if any(gpu.kind == "cuda" and not gpu.holds_pytorchs_tensors for gpu in gpus):
        report.leave_out(
            "all that needs PyTorch's own CUDA tensors: torch.compile on them, with PyTorch's allocator, random "
            "numbers and streams; the test of test_cuda.py that needs a GPU; and rivals on the GPU"
        )
    if build.is_emulated:
        report.leave_out("NVIDIA's driver, compiler and libraries, and so their rounding, their timing and any speed")
    return Machine(gpus, rival)
