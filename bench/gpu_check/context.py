"""What every part of the check is given."""

import dataclasses
from collections.abc import Sequence

from .build import Build
from .machine import Machine
from .report import Report


@dataclasses.dataclass
class Context:
    build: Build
    machine: Machine
    report: Report
    cores: int
    batches: dict[str, int]  # of each workload
    rivals: Sequence[str]
