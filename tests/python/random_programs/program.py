"""A program is Python source, so a failure prints as a function that can be pasted."""

import dataclasses
import random
import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FLOATS = {"f32": torch.float32, "f64": torch.float64, "f16": torch.float16, "bf16": torch.bfloat16}
OTHERS = {"i64": torch.int64, "i32": torch.int32, "i16": torch.int16, "u8": torch.uint8, "b8": torch.bool}
NAME_OF = {dtype: name for name, dtype in (FLOATS | OTHERS).items()}
VALUE = re.compile(r"\b[xv]\d+\b")


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    # Floats are normal with this deviation, or uniform in [0.5, 1.5] if it is 0. Integers are below it.
    scale: float
    needs_gradient: bool = False
    is_weight: bool = False

    def storage(self, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed * 1000 + int(self.name[1:]))
        length = self.offset + 2 + sum(max(n - 1, 0) * step for n, step in zip(self.sizes, self.strides, strict=True))
        if not self.dtype.is_floating_point:
            return torch.randint(max(int(self.scale), 1), (length,), generator=generator).to(self.dtype)
        if self.scale == 0:
            return (torch.rand(length, generator=generator, dtype=torch.float32) + 0.5).to(self.dtype)
        return (torch.randn(length, generator=generator, dtype=torch.float32) * self.scale).to(self.dtype)

    def view(self, storage: Tensor) -> Tensor:
        return storage.as_strided(self.sizes, self.strides, self.offset).detach()


@dataclasses.dataclass(frozen=True)
class Line:
    name: str
    code: str
    # An input that can stand in for the result.
    result: Input
    writes: bool = False


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    inputs: tuple[Input, ...]
    lines: tuple[Line, ...]
    outputs: tuple[str, ...]
    mode: str  # train, infer or freeze
    threads: tuple[int, ...]
    l2_kb: int  # with a small cache, small tensors reach fused regions
    dynamic: bool = False

    def source(self, noisy: bool = False) -> str:
        body = [
            f"{line.name} = noise({line.code}, {line.result.dtype})" if noisy else f"{line.name} = {line.code}"
            for line in self.lines
        ]
        head = f"def program({', '.join(item.name for item in self.inputs)}):"
        return "\n    ".join([head, *body, f"return ({', '.join(self.outputs)},)"])

    def pruned(self) -> "Program":
        wanted, lines = set(self.outputs), list[Line]()
        for line in reversed(self.lines):
            if line.writes or line.name in wanted:
                wanted.update(VALUE.findall(line.code))
                lines.insert(0, line)
        return dataclasses.replace(self, lines=tuple(lines), inputs=tuple(x for x in self.inputs if x.name in wanted))

    def __str__(self) -> str:
        inputs = [
            f"# {x.name}: {NAME_OF[x.dtype]}{list(x.sizes)} strides {list(x.strides)} + {x.offset}"
            + (", needs a gradient" if x.needs_gradient and self.mode == "train" else "")
            for x in self.inputs
        ]
        settings = f"# {self.mode}, threads {self.threads}, {self.l2_kb} KB of L2, dynamic {self.dynamic}"
        return "\n".join([settings, *inputs, self.source()])


def dense_strides(sizes: Sequence[int], order: Sequence[int]) -> list[int]:
    strides, step = [0] * len(sizes), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(sizes[axis], 1)
    return strides


def random_layout(rng: random.Random, sizes: Sequence[int], may_repeat: bool) -> tuple[tuple[int, ...], int]:
    """Strides and an offset."""
    order, roll = list(range(len(sizes))), rng.random()
    if roll < 0.25:
        rng.shuffle(order)
    elif roll < 0.5 and len(sizes) > 2:
        order.append(order.pop(1))
    if not sizes or rng.random() < 0.75:
        return tuple(dense_strides(sizes, order)), 0
    axis, step = rng.randrange(len(sizes)), rng.choice([1, 1, 2])
    strides = dense_strides([n * step + rng.choice([0, 1, 3]) if d == axis else n for d, n in enumerate(sizes)], order)
    strides[axis] *= 0 if may_repeat and rng.random() < 0.15 else step
    return tuple(strides), rng.choice([0, 1, 5])


def namespace(wide: bool = False) -> dict[str, Any]:
    return {"torch": torch, "F": F, **OTHERS, **{name: torch.float64 if wide else t for name, t in FLOATS.items()}}
