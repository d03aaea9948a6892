"""A job that holds one step of a model to float64, in each of some modes that a GPU can run it in."""

import argparse
import contextlib
import dataclasses
import sys

import torch

import agreement
import torch_weft
import workloads
from agreement import Run, Tensors
from torch_weft import _native

# A CUDA graph is captured when its addresses come for the third time, and an allocator takes some steps to settle.
_EARLIER_STEPS = 8


@dataclasses.dataclass(frozen=True)
class Mode:
    precision: agreement.Precision = agreement.FLOAT32
    # Whether the step that counts comes after others, where those leave CUDA graphs for it to replay.
    comes_late: bool = True
    has_side_stream: bool = False


MODES = {
    "float32": Mode(comes_late=False),
    "replay": Mode(),
    "bfloat16": Mode(agreement.BFLOAT16),
    "tf32": Mode(agreement.TF32),
    "side-stream": Mode(has_side_stream=True),
}


class _Step:
    """A step in a mode."""

    def __init__(self, mode: Mode, device: torch.device, is_compiled: bool) -> None:
        self._mode, self._device = mode, device
        self._comes_late = mode.comes_late and _native.is_cuda_named()
        # Few single ops have enough steps for a graph.
        self._must_replay = is_compiled
        self.faults: list[str] = []

    def __call__(self, model: torch.nn.Module, run: Run, x: torch.Tensor) -> tuple[Tensors, Tensors]:
        # The earlier steps get other data, so that no result that they left behind can pass.
        other = torch.randn(x.shape).to(x.device) if x.is_floating_point() else x.flip(0).clamp(max=int(x.max()) // 2)
        place = other.clone()
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()] if model.training else []

        def in_its_dtype(x: torch.Tensor) -> object:
            with torch.autocast(x.device.type, torch.bfloat16, enabled=self._mode.precision is agreement.BFLOAT16):
                return run(x)

        def step(data: torch.Tensor) -> tuple[Tensors, Tensors]:
            model.zero_grad()
            for buffer, at_first in buffers:
                buffer.copy_(at_first)
            if self._mode.has_side_stream:
                self._hold_up_stream()
            return agreement.values_and_gradients(model, in_its_dtype, place.copy_(data))

        if not self._comes_late:
            return step(x)
        for _ in range(_EARLIER_STEPS):
            step(other)
        before = self._replays()
        results = step(x)
        if self._must_replay and self._replays() == before:
            self.faults.append(f"no CUDA graph was replayed after {_EARLIER_STEPS} steps")
        return results

    def _replays(self) -> int:
        return _native.replays(self._device.index, self._device.type == "cuda")

    def _hold_up_stream(self) -> None:
        """Work that goes to another stream then runs before its input is there. A weft device has no other."""
        side = 8192 if self._device.type == "cuda" else 8
        square = torch.ones(side, side, device=self._device)
        square @ square


def faults_in(mode: Mode, name: str, contender: str, device: torch.device) -> list[str]:
    workload = workloads.load(name, batch=4)
    for module in workload.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0  # the runs that are compared would each draw their own masks
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = mode.precision is agreement.TF32
    torch_weft.reset_stats()

    def route(model: torch.nn.Module) -> Run:
        torch.compiler.reset()  # past its limit of compilations, Dynamo would run the model eagerly
        return workloads.as_run_by(contender, model)

    step = _Step(mode, device, contender == "weft")
    streams = torch.get_device_module(device)
    with streams.stream(streams.Stream(device)) if mode.has_side_stream else contextlib.nullcontext():
        lines = agreement.lasting_disagreements(workload.model, workload.inputs, route, device, mode.precision, step)
    streams.synchronize(device)
    if torch_weft.stats()["plans_built"] + torch_weft.stats()["plan_hits"] == 0:
        lines.append("Weft ran none of it")
    return lines + step.faults


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m gpu_check.modes", description=__doc__)
    parser.add_argument("workload", help="such as resnet18/train")
    parser.add_argument("contender", choices=["weft", "weft-device"], help="compiled, or op by op")
    parser.add_argument("device", help="such as weft:0 or cuda:0")
    parser.add_argument("modes", nargs="+", choices=MODES)
    arguments = parser.parse_args()
    device, has_failed = workloads.device_named(arguments.device), False
    for name in arguments.modes:
        lines = faults_in(MODES[name], arguments.workload, arguments.contender, device)
        print(*(f"{name}: {line}" for line in lines or ["agrees"]), sep="\n")
        has_failed |= bool(lines)
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
