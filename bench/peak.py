"""The machine's measured peak, and how near to it a piece of work came."""

import dataclasses
import json
import subprocess
from pathlib import Path

BUILD = Path(__file__).resolve().parent.parent / "build/dev"


@dataclasses.dataclass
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


def measure(threads: int) -> Peak:
    built = subprocess.run(["cmake", "--build", BUILD, "--target", "weft_peak"], capture_output=True, text=True)
    if built.returncode != 0:
        raise SystemExit(f"{built.stdout}{built.stderr}could not build bench/peak.cpp; `make setup` prepares {BUILD}")
    return Peak(**json.loads(subprocess.check_output([BUILD / "bench/weft_peak", str(threads)])))
