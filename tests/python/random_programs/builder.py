"""Grows a program, running each line in eager PyTorch to learn its sizes."""

import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .program import Input, Line, namespace, random_layout

MOST_ELEMENTS = 3_000_000


class RejectedError(Exception):
    """The op does not suit its operand."""


def require(condition: object) -> None:
    if not condition:
        raise RejectedError


class Builder:
    def __init__(self, seed: int, rng: random.Random) -> None:
        self.seed, self.rng = seed, rng
        self.inputs: list[Input] = []
        self.lines: list[Line] = []
        self.scope = namespace()
        self.values: list[str] = []
        # Storages that may not be written: weights, indices, and those whose aliases depend on a layout.
        self.sealed: set[int] = set()
        self.pending: list[str] = []

    def __getitem__(self, name: str) -> Tensor:
        tensor: Tensor = self.scope[name]
        return tensor

    def pick(self, *choices: Any) -> Any:
        return self.rng.choice(choices)

    def chance(self, share: float) -> bool:
        return self.rng.random() < share

    def axis(self, v: str) -> int:
        require(self[v].dim())
        return self.rng.randrange(self[v].dim())

    def axes(self, v: str) -> list[int]:
        require(self[v].dim())
        return sorted(self.rng.sample(range(self[v].dim()), self.rng.randint(1, self[v].dim())))

    def new(self, sizes: Sequence[int], dtype: torch.dtype, scale: float = 1, role: str = "data") -> str:
        """The role is data, weight, or fixed for what has no gradient."""
        require(math.prod(max(n, 1) for n in sizes) <= MOST_ELEMENTS)
        if not dtype.is_floating_point and role != "fixed":
            scale = 2 if dtype == torch.bool else 7
        strides, offset = random_layout(self.rng, sizes, may_repeat=role == "data")
        learns = dtype.is_floating_point and role != "fixed" and self.chance(0.85 if role == "weight" else 0.65)
        item = Input(f"x{len(self.inputs)}", tuple(sizes), strides, offset, dtype, scale, learns, role != "data")
        self.inputs.append(item)
        self.scope[item.name] = item.view(item.storage(self.seed))
        if learns or role != "data":
            self.seal(item.name)
        return item.name

    def weight(self, v: str, *sizes: int, fan: int = 1) -> str:
        return self.new(sizes, self[v].dtype, 1 / math.sqrt(max(fan, 1)), "weight")

    def optional(self, v: str, *sizes: int) -> str:
        return self.weight(v, *sizes) if self.chance(0.7) else "None"

    def index(self, sizes: Sequence[int], bound: int) -> str:
        require(bound > 0)
        return self.new(sizes, torch.int64, bound, "fixed")

    def partner(self, v: str) -> str:
        """An earlier value of the same sizes, or a new one that broadcasts."""
        earlier = [name for name in self.values if name != v and self[name].shape == self[v].shape]
        if earlier and self.chance(0.65):
            return self.rng.choice(earlier)
        full = self.chance(0.4)
        return self.new([n if full or self.chance(0.5) else 1 for n in self[v].shape], self[v].dtype)

    def storage_of(self, v: str) -> int:
        return int(self[v].untyped_storage()._cdata)

    def seal(self, v: str) -> str:
        self.sealed.add(self.storage_of(v))
        return v

    def emit(self, code: str, writes: bool = False) -> str:
        try:
            value = eval(code, self.scope)
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError) as error:
            raise RejectedError from error
        is_tame = not value.is_floating_point() or not value.numel() or bool(value.abs().max() < 3e4)
        require(writes or (value.numel() <= MOST_ELEMENTS and is_tame))
        name = f"v{len(self.lines) + 500}"
        scale = 1 if value.is_floating_point() else 2
        stand_in = Input(name, tuple(value.shape), value.stride(), 0, value.dtype, scale, value.is_floating_point())
        self.lines.append(Line(name, code, stand_in, writes))
        self.scope[name] = value
        self.values.append(name)
        return name

    def reshape(self, v: str, *sizes: int) -> str:
        return self.seal(self.emit(f"{self.seal(v)}.reshape({list(sizes)})"))
