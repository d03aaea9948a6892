"""The ops that programs are made of. Each takes a value by name, adds some lines and names their result."""

import math
from collections.abc import Callable

import torch

from .builder import MOST_ELEMENTS, Builder, require
from .program import OTHERS

MOST_MULTIPLIES = 200_000_000
Op = Callable[[Builder, str], str]


def divisor(b: Builder, n: int) -> int:
    return b.rng.choice([d for d in range(1, max(n, 1) + 1) if n % d == 0])


def channels(b: Builder) -> int:
    return int(b.pick(1, 2, 3, 4, 5, 8, 8, 12, 16, 16, 17, 24, 31, 32, 32, 40, 48, 64, 96))


def convolution(b: Builder, v: str, kind: str = "any") -> str:
    x = b[v]
    rank = x.dim() - 2
    require(1 <= rank <= 3 and x.is_floating_point() and x.shape[1])
    groups, made = 1, channels(b)
    taps, stride, dilation = [1] * rank, [1] * rank, [1] * rank
    if kind in ("any", "transposed", "depthwise"):
        square = b.chance(0.6)
        taps, stride, dilation = (
            [b.pick(*choices)] * rank if square else [b.pick(*choices) for _ in range(rank)]
            for choices in ((1, 2, 3, 3, 3, 4, 5, 7), (1, 1, 1, 2, 2, 3), (1, 1, 1, 1, 2, 3))
        )
    if kind == "depthwise":
        groups, made = x.shape[1], x.shape[1] * b.pick(1, 1, 1, 1, 1, 2)
    elif kind == "winograd":
        taps, made = [3] * rank, max(made, 16)
    elif kind != "pointwise" and b.chance(0.35):
        groups = divisor(b, x.shape[1])
        made = groups * b.pick(1, 2, 3, x.shape[1] // groups, x.shape[1] // groups)
    padding = [
        b.pick(k // 2 * d, k // 2 * d, k // 2 * d, 0, b.rng.randint(0, k)) for k, d in zip(taps, dilation, strict=True)
    ]
    if kind == "pointwise":
        padding = [0] * rank
    fan = x.shape[1] // groups * math.prod(taps)
    require(x.numel() // x.shape[1] * made * fan <= MOST_MULTIPLIES)
    if kind == "transposed":
        extra = [b.rng.randrange(s) for s in stride]
        weight = b.weight(v, x.shape[1], made // groups, *taps, fan=fan)
        rest = f"{stride}, {padding}, {extra}, {groups}, {dilation}"
        spans = zip(x.shape[2:], stride, padding, taps, dilation, extra, strict=True)
        # PyTorch refuses an empty result in float64, which the oracle needs.
        require(all((n - 1) * s - 2 * p + (k - 1) * d + e >= 0 for n, s, p, k, d, e in spans))
        return b.emit(f"F.conv_transpose{rank}d({v}, {weight}, {b.optional(v, made)}, {rest})")
    weight = b.weight(v, made, x.shape[1] // groups, *taps, fan=fan)
    return b.emit(f"F.conv{rank}d({v}, {weight}, {b.optional(v, made)}, {stride}, {padding}, {dilation}, {groups})")


def batch_norm(b: Builder, v: str) -> str:
    x = b[v]
    require(x.dim() >= 2 and x.is_floating_point() and x.numel() > 3 * x.shape[1])
    size, trains = x.shape[1], b.chance(0.5)
    mean, variance = b.new([size], x.dtype, 1, "fixed"), b.new([size], x.dtype, 0, "fixed")
    code = f"F.batch_norm({v}, {mean}, {variance}, {b.optional(v, size)}, {b.optional(v, size)}, {trains})"
    return b.emit(code)


def other_norm(b: Builder, v: str) -> str:
    x = b[v]
    require(x.dim() >= 2 and x.is_floating_point() and x.numel())
    size, last = x.shape[1], list(x.shape[-b.pick(1, 1, 1, 2) :])
    match b.pick("group", "layer", "layer", "rms", "instance", "unit", "softmax", "softmax"):
        case "group":
            groups = divisor(b, size)
            require(x[0].numel() > groups)  # else the result is only rounding error
            return b.emit(f"F.group_norm({v}, {groups}, {b.optional(v, size)}, {b.optional(v, size)})")
        case "layer":
            return b.emit(f"F.layer_norm({v}, {last}, {b.optional(v, *last)}, {b.optional(v, *last)})")
        case "rms":
            return b.emit(f"F.rms_norm({v}, {last}, {b.optional(v, *last)}, 1e-5)")
        case "instance":
            return b.emit(f"F.instance_norm({v}, weight={b.optional(v, size)}, bias={b.optional(v, size)})")
        case "unit":
            return b.emit(f"F.normalize({v}, dim={b.axis(v)}, eps=1e-2)")
    return b.emit(f"{v}.{b.pick('softmax', 'log_softmax')}({b.pick(-1, b.axis(v))})")


ACTIVATIONS = """
    {}.relu() | {}.relu() | F.relu6({}) | F.silu({}) | F.gelu({}) | F.gelu({}, approximate='tanh') | {}.tanh()
    | {}.sigmoid() | F.hardswish({}) | F.leaky_relu({}, 0.1) | F.elu({}) | F.softplus({}) | {}.clamp(-0.5, 1.5)
    | {}.abs() | {}.sin() | {}.square() | -{} | {} * 0.5 | {} + 1 | 2 - {} | {}.erf() | ({}.abs() + 1).log()
    | ({}.abs() + 1).rsqrt() | (-{}.abs()).exp() | ({}.abs() + 0.5) ** 1.7 | {}.clamp_min(0.25) | F.mish({}) | {} / 3
    | {}.clone() | F.hardsigmoid({}) | F.hardtanh({}) | F.celu({}, 0.5) | F.selu({}) | F.softsign({}) | F.logsigmoid({})
    | F.tanhshrink({}) | F.softshrink({}) | F.hardshrink({}) | F.threshold({}, 0.25, -1) | F.rrelu({})
"""
BINARIES = """
    {0} + {1} | {0} + {1} | {0} * {1} | {0} - {1} | torch.add({0}, {1}, alpha=2) | {0} / ({1}.abs() + 1)
    | torch.maximum({0}, {1}) | torch.where({1} > 0, {0}, {1}) | {0}.masked_fill({1} > 0.5, 2) | {0} * {1}.sigmoid()
    | torch.addcmul({0}, {0}, {1}) | torch.lerp({0}, {1}, 0.25) | {0} > {1} | torch.minimum({1}, {0})
    | {1} - {0} * {0}
"""
WHOLES = """
    {0} % 3 | {0} // 2 | {0} * 37 | {0} * 1 >> 1 | ~{0} | {0} ^ {1} | {0} & {1} | {0} == {1} | {0} * {1} + {0}
    | {0} / 2
"""
REDUCTIONS = """
    {0}.sum({1}) | {0}.sum({1}) | {0}.mean({1}) | {0}.mean({1}) | {0}.amax({1}) | {0}.amin({1}) | {0}.var({1})
    | {0}.logsumexp({1}) | torch.linalg.vector_norm({0}, 2, {1}) | ({0} > 0).sum({1}) | ({0} > 1).any({1})
    | torch.var_mean({0}, {1})[1] | ({0} * {0}).sum({1})
"""
ALONG = """
    {0}.cumsum({1}) | {0}.max({1})[0] | {0}.argmax({1}) | {0}.min({1}, keepdim=True)[1] | {0}.flip({1})
    | {0}.sort(dim={1}, stable=True)[0] | {0}.roll(2, {1}) | {0}.repeat_interleave(2, {1}) | {0}.diff(dim={1})
    | {0}.cummax({1})[0] | F.glu({0}, {1}) | ({0}.tanh() * 0.1 + 1).prod({1}) | {0}.tril({1} - 1) | {0}.triu({1})
"""
WRITES = """
    {0}.add_({1}) | {0}.mul_({1}) | {0}.copy_({1}) | {0}.zero_() | {0}.fill_(2) | {0}.relu_() | {0}.mul_(2)
    | {0}.masked_fill_({1} > 0, 1) | {0}.clamp_(-1, 1) | {0}.sub_({0}.sum(-1, keepdim=True)) | {0}.copy_({0}.flip(0))
    | {0}.addcmul_({1}, {1}) | {0}.neg_() | {0}.cumsum_(0) | {0}.tril_() | {0}.add_({0})
"""


def one_of(b: Builder, table: str) -> str:
    return b.rng.choice(table.split("|")).strip()


def activation(b: Builder, v: str) -> str:
    if b.chance(0.03):
        return b.emit(f"F.prelu({v}, {b.weight(v, 1)})")
    return b.emit(one_of(b, ACTIVATIONS).format(v))


def binary(b: Builder, v: str) -> str:
    table = WHOLES if not b[v].is_floating_point() and b.chance(0.5) else BINARIES
    return b.emit(one_of(b, table).format(v, b.partner(v)))


def reduction(b: Builder, v: str) -> str:
    keep = b.chance(0.6)
    total = b.emit(one_of(b, REDUCTIONS).format(v, f"{b.axes(v)}, keepdim={keep}"))
    if keep and b.chance(0.7):
        return b.emit(b.pick("{0} - {1} * 0.125", "{0} * {1}.sigmoid()", "{0} / ({1}.abs() + 1)").format(v, total))
    return total


def along_axis(b: Builder, v: str) -> str:
    return b.emit(one_of(b, ALONG).format(v, b.axis(v)))


def pool(b: Builder, v: str) -> str:
    rank = b[v].dim() - 2
    require(1 <= rank <= 3 and b[v].is_floating_point())
    taps = [b.pick(1, 2, 2, 3, 3, 5) for _ in range(rank)]
    window = f"{taps}, {[b.pick(1, 2, 2, 3) for _ in taps]}, {[b.rng.randint(0, k // 2) for k in taps]}"
    sizes = [b.pick(1, 2, 3, 7, n // 2 + 1, n * 2) for n in b[v].shape[2:]]
    match b.pick("max", "max", "avg", "avg", "adaptive", "resize", "pad", "shuffle"):
        case "max":
            return b.emit(f"F.max_pool{rank}d({v}, {window}, {b.pick(1, 1, 2)}, {b.chance(0.3)})")
        case "avg":
            return b.emit(f"F.avg_pool{rank}d({v}, {window}, {b.chance(0.3)}, {b.chance(0.5)})")
        case "adaptive":
            return b.emit(f"F.adaptive_{b.pick('avg', 'max')}_pool{rank}d({v}, {sizes})")
        case "resize":
            mode = b.pick("nearest", ("linear", "bilinear", "trilinear")[rank - 1], "bicubic")
            return b.emit(f"F.interpolate({v}, {sizes}, mode={mode!r})")
        case "pad":
            mode = b.pick("constant", "reflect", "replicate", "circular")
            return b.emit(f"F.pad({v}, {[b.pick(0, 1, 1, 2, -1) for _ in range(2 * rank)]}, {mode!r})")
    shuffle = b.pick("pixel_shuffle", "pixel_unshuffle", "channel_shuffle")
    require(shuffle != "pixel_unshuffle" or b[v].numel())  # PyTorch's CPU leaves the sizes of an empty tensor unchanged
    return b.emit(f"F.{shuffle}({v}, 2)")


def product(b: Builder, v: str) -> str:
    x = b[v]
    require(x.dim() and x.dtype != torch.bool)
    made, inner = b.pick(channels(b), inner_size(b), x.shape[-1]), x.shape[-1]
    require(x.numel() * max(made, *x.shape[-2:]) <= MOST_MULTIPLIES)
    match b.pick("linear", "linear", "linear", "batched", "left", "gram", "vector"):
        case "linear":
            return b.emit(f"F.linear({v}, {b.weight(v, made, inner, fan=inner)}, {b.optional(v, made)})")
        case "batched":
            return b.emit(f"{v} @ {b.weight(v, *(b.pick(n, n, 1) for n in x.shape[:-2]), inner, made, fan=inner)}")
        case "left":
            return b.emit(f"{b.weight(v, made, x.shape[-2:][0], fan=x.shape[-2:][0])} @ {v}")
        case "gram":
            require(x.dim() > 1)
            return b.emit(b.pick("{0} @ {0}.mT / {1}", "{0}.mT @ {0} / {2}").format(v, inner + 1, x.shape[-2] + 1))
    return b.emit(f"{v} @ {b.weight(v, inner, fan=inner)}")


def inner_size(b: Builder) -> int:
    return int(b.pick(1, 7, 16, 33, 64, 64, 96, 128, 130, 256, 257, 384, 520))


def attention(b: Builder, v: str) -> str:
    x = b[v]
    require(x.dim() == 3 and x.is_floating_point() and x.numel())
    batch, length, width = x.shape
    heads = divisor(b, math.gcd(width, 24))
    keys = b.pick(length, length, 1, inner_size(b))
    require(x.numel() * keys <= MOST_MULTIPLIES // 2 and batch * heads * length * keys <= MOST_ELEMENTS)
    q = k = value = b.emit(f"{b.reshape(v, batch, length, heads, width // heads)}.transpose(1, 2)")
    shared = heads
    if keys != length or b.chance(0.6):
        shared = b.pick(heads, heads, divisor(b, heads))
        k, value = (b.new([batch, shared, keys, width // heads], x.dtype) for _ in range(2))
    sizes = [*[b.pick(n, 1) for n in (batch, heads, length)][b.pick(0, 0, 2) :], keys]
    match b.pick("none", "causal", "bool", "float"):
        case "none":
            mask = f"scale={b.pick(None, 0.1)}"
        case "causal":
            mask = "is_causal=True"
        case "bool":
            mask = b.new(sizes, torch.bool, 4, "fixed")
        case _:
            mask = b.new(sizes, x.dtype, 1, b.pick("fixed", "fixed", "weight"))
    mixed = b.emit(f"F.scaled_dot_product_attention({q}, {k}, {value}, {mask}, enable_gqa={shared != heads})")
    return b.reshape(b.emit(f"{mixed}.transpose(1, 2)"), *x.shape)


def slices(b: Builder, v: str) -> str:
    require(b[v].dim())
    parts = []
    for n in b[v].shape:
        start = b.rng.randint(0, n // 2)
        stop = b.rng.randint(min(start + 1, n), n) if b.chance(0.97) else start
        parts.append(b.pick(":", ":", ":", f"{start}:{stop}", f"{start}::{b.pick(2, 3)}", f"{start}:"))
    if b.chance(0.15):
        parts[b.axis(v)] = b.pick("0", "-1")
    return b.emit(f"{v}[{', '.join(parts)}]")


def view(b: Builder, v: str) -> str:
    x = b[v]
    match b.pick("permute", "permute", "slice", "slice", "unsqueeze", "diagonal", "chunk"):
        case "permute":
            return b.emit(f"{v}.permute({b.rng.sample(range(x.dim()), x.dim())})")
        case "slice":
            return slices(b, v)
        case "unsqueeze":
            return b.emit(f"{v}.unsqueeze({b.rng.randint(0, x.dim())})")
        case "diagonal":
            return b.emit(f"{v}.diagonal({b.pick(0, 1, -1)}, {b.axis(v)}, {b.axis(v)})")
    return b.emit(f"{v}.narrow({(axis := b.axis(v))}, {x.shape[axis] // 2}, {x.shape[axis] - x.shape[axis] // 2})")


def rearrange(b: Builder, v: str) -> str:
    x = b[v]
    match b.pick("merge", "split", "any", "expand", "unfold", "repeat", "contiguous"):
        case "merge":
            axis = b.axis(v)
            return b.reshape(v, *x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
        case "split":
            axis = b.axis(v)
            first = divisor(b, x.shape[axis])
            return b.reshape(v, *x.shape[:axis], first, x.shape[axis] // first, *x.shape[axis + 1 :])
        case "any":
            return b.reshape(v, *b.rng.sample(list(x.shape), x.dim()))
        case "expand":
            axis = b.rng.randint(0, x.dim())
            sizes = [*x.shape[:axis], b.pick(1, 2, 3), *x.shape[axis:]]
            return b.emit(f"{b.seal(v)}.unsqueeze({axis}).expand({sizes})")
        case "unfold":
            return b.emit(f"{b.seal(v)}.unfold({b.axis(v)}, {b.pick(1, 2, 3)}, {b.pick(1, 2, 3)})")
        case "repeat":
            return b.emit(f"{v}.repeat({[b.pick(1, 1, 2) for _ in x.shape]})")
    return b.seal(b.emit(f"{b.seal(v)}.contiguous()"))


def join(b: Builder, v: str) -> str:
    axis, x = b.axis(v), b[v]
    fits = [
        name
        for name in b.values
        if b[name].dim() == x.dim() and all(d == axis or b[name].shape[d] == n for d, n in enumerate(x.shape))
    ]
    fresh = [b.new([b.pick(0, 1, 3, 8) if d == axis else n for d, n in enumerate(x.shape)], x.dtype)]
    parts = [v, *(b.rng.choice(fits + fresh) for _ in range(b.pick(1, 1, 2, 3)))]
    b.rng.shuffle(parts)
    return b.emit(f"torch.{b.pick('cat', 'cat', 'cat', 'stack')}([{', '.join(parts)}], {axis})")


def indexing(b: Builder, v: str) -> str:
    axis, x = b.axis(v), b[v]
    length, count = x.shape[axis], b.pick(1, 3, x.shape[axis], x.shape[axis] + 2)
    sizes = [count if d == axis else n for d, n in enumerate(x.shape)]
    match b.pick("select", "gather", "scatter", "add", "index", "embed", "loss"):
        case "select":
            return b.emit(f"{v}.index_select({axis}, {b.index([count], length)})")
        case "gather":
            return b.emit(f"{v}.gather({axis}, {b.index(sizes, length)})")
        case "scatter":
            return b.emit(f"{v}.scatter_add({axis}, {b.index(sizes, length)}, {b.new(sizes, x.dtype)})")
        case "add":
            return b.emit(f"torch.zeros_like({v}).index_add({axis}, {b.index([length], length)}, {v}) + {v}")
        case "index":
            return b.emit(f"{v}[{':, ' * axis}{b.index([count], length)}]")
        case "embed":
            return b.emit(f"{v} + F.embedding({b.index(x.shape[:-1], 11)}, {b.weight(v, 11, x.shape[-1])})")
    require(x.dim() >= 2)
    labels = b.index([x.shape[0], *x.shape[2:]], x.shape[1])
    settings = (
        f"reduction={b.pick('mean', 'none')!r}, label_smoothing={b.pick(0.0, 0.1)}, ignore_index={b.pick(-100, 0)}"
    )
    return b.emit(f"F.cross_entropy({v}, {labels}, {settings})")


def write(b: Builder, v: str) -> str:
    if b.storage_of(v) in b.sealed:
        v = b.emit(f"{v} * 1")
    target = v
    for _ in range(b.pick(0, 1, 1, 2)):
        target = view(b, target)
    other = b.partner(target)
    require(b.storage_of(other) != b.storage_of(target) and 0 not in b[target].stride())
    b.emit(one_of(b, WRITES).format(target, other), writes=True)
    return v


def canvas(b: Builder, v: str) -> str:
    """Draws the value on a larger or equal one that starts as a fill."""
    require(b[v].dim())
    sizes = [n + (b.pick(0, 1, 5) if d > 1 or b.chance(0.1) else 0) for d, n in enumerate(b[v].shape)]
    whole = b.emit(f"{v}.new_full({sizes}, {b.pick(0, 0, 1)})")
    starts = [b.rng.randint(0, size - n) for size, n in zip(sizes, b[v].shape, strict=True)]
    part = ", ".join(f"{start}:{start + n}" for start, n in zip(starts, b[v].shape, strict=True))
    b.emit(f"{whole}[{part}].copy_({v})", writes=True)
    return whole


def cast(b: Builder, v: str) -> str:
    dtype = b.pick("f32", "f32", "f32", "f64", "f16", "bf16", *([] if b[v].is_floating_point() else OTHERS))
    return b.emit(f"{v}.to({dtype}, copy=True)")
