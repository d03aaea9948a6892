"""The most that a device does in a second, and how near to it a piece of work came."""

import dataclasses
import functools
import time

import torch

from .. import _native
from .._compile.program import segment_place

_SECONDS_FOR_PRODUCTS = 0.06
_SECONDS_FOR_EACH_COPY = 0.01
# A product grows until it takes this long, so that starting it counts for little.
_SHORTEST_PRODUCT = 0.002


@dataclasses.dataclass(frozen=True)
class Peak:
    # Both are per second. Each bandwidth comes with the bytes of its working set, smallest first.
    flops: float
    bandwidths: list[tuple[float, float]]

    def share(self, seconds: float, flops: float, size: float) -> tuple[float, str]:
        """The least possible time over the time taken, and which of arithmetic and memory sets it.

        The `size` bytes are taken to lie in the nearest cache that holds them, as they do when one kernel repeats.
        """
        fitting = [rate for working_set, rate in self.bandwidths if working_set <= size]
        bandwidth = fitting[-1] if fitting else self.bandwidths[0][1]
        least, limit = max((flops / self.flops, "arithmetic"), (size / bandwidth, "memory"))
        return least / max(seconds, 1e-9), limit

    def __str__(self) -> str:
        rates = ", ".join(f"{rate / 1e9:.0f} over {size / 2**20:g} MB" for size, rate in self.bandwidths)
        return f"peak: {self.flops / 1e9:.0f} GFLOP/s in float32; GB/s, read and written: {rates}"


def _best_step(op: str, operands: list[torch.Tensor], seconds: float) -> _native.StepProfile:
    """The fastest of the runs of one op that fit into that time. A second operand is packed ahead."""
    graph = _native.Graph()
    kinds = (_native.InputKind.TENSOR, _native.InputKind.FROZEN_TENSOR)[: len(operands)]
    graph.add_output(graph.add_node(op, [graph.add_input(kind) for kind in kinds]))
    device = operands[0].device
    slots = list(range(len(operands)))
    segment = _native.Segment(graph, slots, [0], lambda *_: None, *segment_place(device))
    constants = _native.FrozenConstants()
    steps: list[_native.StepProfile] = []
    end = time.perf_counter() + seconds
    while len(steps) < 3 or time.perf_counter() < end:
        profiler = _native.Profiler()
        segment.run(list(operands), _native.Slots([]), 0, constants, profiler)
        steps.append(max(profiler.steps, key=lambda step: step.flops))
    return min(steps, key=lambda step: step.seconds)


@functools.cache
def _measure(device: torch.device, threads: int) -> Peak:
    def ones(*sizes: int) -> torch.Tensor:
        return torch.ones(sizes, dtype=torch.float32, device=device)

    flops = 0.0
    for size in (384, 768, 1536, 3072):
        product = _best_step("mm", [ones(2 * size, size), ones(size, size)], _SECONDS_FOR_PRODUCTS)
        flops = max(flops, product.flops / product.seconds)
        if product.seconds >= _SHORTEST_PRODUCT:
            break
    # Each is read and written, so the working sets go from 512 KB to 128 MB.
    copies = [_best_step("neg", [ones(4**power)], _SECONDS_FOR_EACH_COPY) for power in range(8, 13)]
    rates = [copy.bytes / copy.seconds for copy in copies]
    # A smaller working set is never the slower, unless something disturbed its measurement.
    return Peak(flops, [(copy.bytes, max(rates[index:])) for index, copy in enumerate(copies)])


def measure(device: torch.device) -> Peak:
    """The engine's own best float32 product and element-wise loop, on PyTorch's threads. Measured once."""
    return _measure(device, torch.get_num_threads())
