"""Which ops follow one another in each kind of program, and the program that a seed stands for."""

import math
import random

import torch

from .builder import Builder, RejectedError
from .layers import (
    Op,
    activation,
    along_axis,
    attention,
    batch_norm,
    binary,
    canvas,
    cast,
    channels,
    convolution,
    indexing,
    inner_size,
    join,
    other_norm,
    pool,
    product,
    rearrange,
    reduction,
    slices,
    view,
    write,
)
from .program import FLOATS, OTHERS, VALUE, Program

THREAD_COUNTS = (2, 3, 5, 7, 16, 64)


def in_turn(*ops: Op) -> Op:
    def run(b: Builder, v: str) -> str:
        for op in ops:
            v = op(b, v)
        return v

    return run


def conv(kind: str) -> Op:
    return lambda b, v: convolution(b, v, kind)


def perhaps(op: Op) -> Op:
    return lambda b, v: op(b, v) if b.chance(0.6) else v


def relu(b: Builder, v: str) -> str:
    return b.emit(b.pick("{}.relu()", "F.relu6({})", "F.silu({})").format(v))


COMMON: dict[Op, float] = {
    activation: 2,
    binary: 4,
    reduction: 1.5,
    view: 1,
    join: 1,
    write: 1,
    canvas: 0.5,
    other_norm: 2,
}
FAMILIES: dict[str, dict[Op, float]] = {
    "image": COMMON
    | {conv(kind): 2.0 for kind in ("any", "transposed", "depthwise", "pointwise", "winograd")}
    | {in_turn(batch_norm, relu, conv(kind)): 1.5 for kind in ("any", "depthwise", "pointwise", "winograd")}
    | {in_turn(conv("pointwise"), perhaps(relu), conv("depthwise"), perhaps(relu), perhaps(conv("pointwise"))): 4.0}
    | {in_turn(conv("any"), batch_norm, relu): 2.0, in_turn(batch_norm, relu, pool): 1.0, batch_norm: 1.0, pool: 3.0}
    | {rearrange: 0.5, product: 0.5, cast: 0.2, indexing: 0.3},
    # The neighbours that become fused regions and Winograd's products.
    "blocks": {binary: 3.0, activation: 1.0, reduction: 0.7, slices: 0.7, join: 0.7, write: 0.4, view: 0.3, cast: 0.1}
    | {
        in_turn(batch_norm, relu, conv(kind)): 2.0
        for kind in ("any", "depthwise", "pointwise", "winograd", "transposed")
    }
    | {in_turn(canvas, conv(kind)): 0.7 for kind in ("depthwise", "pointwise")}
    | {in_turn(conv("depthwise"), slices): 1.0}
    | {in_turn(binary, conv(kind)): 1.0 for kind in ("any", "depthwise", "pointwise")}
    | {in_turn(conv(kind), perhaps(relu), conv("depthwise"), perhaps(relu)): 1.5 for kind in ("any", "pointwise")}
    | {in_turn(conv("depthwise"), perhaps(batch_norm), perhaps(relu), conv("pointwise")): 3.0}
    | {in_turn(conv("pointwise"), relu, conv("depthwise"), relu, conv("pointwise")): 3.0}
    | {in_turn(other_norm, relu, conv("any")): 1.0, in_turn(batch_norm, relu, pool): 2.0, conv("winograd"): 2.0},
    "sequence": COMMON
    | {
        product: 6.0,
        attention: 4.0,
        other_norm: 5.0,
        rearrange: 1.5,
        indexing: 1.5,
        along_axis: 1.0,
        conv("any"): 1.0,
        cast: 0.3,
    },
    "soup": COMMON
    | {
        view: 4.0,
        rearrange: 4.0,
        write: 4.0,
        cast: 1.5,
        reduction: 3.0,
        along_axis: 2.0,
        indexing: 2.0,
        product: 2.0,
        pool: 1.0,
    }
    | {conv("any"): 1.0, conv("transposed"): 0.5, batch_norm: 0.5},
}


def first_sizes(b: Builder, family: str, most: int) -> list[int]:
    while True:
        if family == "image":
            rank = b.pick(2, 2, 2, 2, 2, 2, 1, 3)
            sides = [b.pick(1, 2, 5, 7, 8, 13, 14, 16, 23, 28, 32, 37, 56, 64, 75, 112) for _ in range(rank)]
            sizes = [b.pick(1, 1, 2, 3, 4, 4, 6, 7, 8, 8, 12, 16, 21, 32), channels(b), *sides]
        elif family == "blocks":
            sizes = [b.pick(1, 4, 4, 5, 6, 7, 8, 12, 16, 21), channels(b), b.rng.randint(6, 48), b.rng.randint(6, 48)]
        elif family == "sequence":
            sizes = [b.pick(1, 2, 3, 4, 7, 16), inner_size(b), inner_size(b)]
        else:
            choices = (1, 1, 2, 2, 3, 3, 4, 5, 6, 8, 12, 17, 32, 33, 64, 100, 257, 1024, 4099)
            sizes = [b.pick(*choices) if b.chance(0.99) else 0 for _ in range(b.pick(0, 1, 2, 2, 3, 3, 3, 4, 4, 5, 8))]
        count = math.prod(max(n, 1) for n in sizes)
        if count <= most and (count >= most // 8 or most < 10_000 or b.chance(0.01)):
            return sizes


def generate(seed: int, largest: int) -> Program:
    """`largest` is the most elements in the first input."""
    rng = random.Random(seed)
    b = Builder(seed, rng)
    family = rng.choice(list(FAMILIES))
    rare = [*FLOATS.values(), *(OTHERS.values() if family == "soup" else [])]
    dtype = rng.choice(rare) if b.chance(0.4 if family == "soup" else 0.15) else torch.float32
    most = b.pick(500, 8000, largest // 8, largest, largest)
    v = b.new(first_sizes(b, family, largest if family == "blocks" else most), dtype)
    b.values.append(v)
    length = rng.randint(3, 14)
    ops, weights = zip(*FAMILIES[family].items(), strict=True)
    for _ in range(100):
        if len(b.lines) >= length:
            break
        try:
            v = rng.choices(ops, weights)[0](b, v if b.chance(0.85) else rng.choice(b.values))
        except RejectedError:
            continue
    used = {name for line in b.lines for name in VALUE.findall(line.code)}
    ends = [line.name for line in b.lines if (line.name not in used and not line.writes) or b.chance(0.05)]
    outputs = tuple(dict.fromkeys([v, *ends[-3:]]))
    threads = (1, *rng.sample(THREAD_COUNTS, 2))
    mode = b.pick("train", "train", "train", "infer", "freeze")
    l2_kb = b.pick(4, 8, 16, 32, 512)
    return Program(seed, tuple(b.inputs), tuple(b.lines), outputs, mode, threads, l2_kb, b.chance(0.03)).pruned()
