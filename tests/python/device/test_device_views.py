"""Random programs of views and writes, and copies of every kind, against the CPU."""

import itertools
import random

import pytest
import torch

from support import FULL
from support.devices import LAYOUTS, assert_same, laid_out, memory_of, strides_of, twin_on
from torch_weft._compile.importer import DTYPES


def draw_view(x, rng):
    if x.dim() == 0:
        return "unsqueeze", (0,)
    axis, other = rng.randrange(x.dim()), rng.randrange(x.dim())
    size = x.shape[axis]
    start = rng.randrange(size)
    views = [
        ("__getitem__", ((*[slice(None)] * axis, slice(start // 2, None, rng.randint(1, 3))),)),
        ("narrow", (axis, start, rng.randint(1, size - start))),
        ("select", (axis, start)),
        ("permute", (rng.sample(range(x.dim()), x.dim()),)),
        ("flatten", (min(axis, other), max(axis, other))),
        ("unflatten", (axis, (rng.choice([n for n in range(1, size + 1) if size % n == 0]), -1))),
        ("unfold", (axis, rng.randint(1, size), rng.randint(1, 3))),
        ("expand", ([2, *x.shape],)),
        ("squeeze", ()),
        *([("diagonal", (0, axis, other))] if axis != other else []),
    ]
    return rng.choice(views if x.dim() < 5 else views[:3])


# Each writes x from y, which has its sizes. Values stay whole and small, so every result is exact.
WRITES = {
    "copy_": lambda x, y: x.copy_(y),
    "add_": lambda x, y: x.add_(y, alpha=2).remainder_(17),
    "mul_": lambda x, y: x.mul_(y).fmod_(13),
    "out=": lambda x, y: torch.maximum(y, 9 - y, out=x),
    "where": lambda x, y: torch.where(y > 4, y, x, out=x),
    "fill_": lambda x, y: x.fill_(3),
    "zero_": lambda x, y: x.zero_(),
    "neg_": lambda x, y: x.neg_(),
    "masked_fill_": lambda x, y: x.masked_fill_(y > 5, 7),
    "cumsum": lambda x, y: torch.cumsum(y % 3, 0, dtype=x.dtype, out=x),
    "flip": lambda x, y: x.copy_(y.flip(-1)),
    "index_put_": lambda x, y: x.unsqueeze(-1).index_put_((torch.tensor([0]),), y.unsqueeze(-1)[-1:].clone()),
    "scatter_": lambda x, y: x.scatter_(0, torch.zeros_like(y, dtype=torch.int64), 5),
}
# These refuse memory that they can tell overlaps. Of the others, some only warn of it.
REFUSING = ("copy_", "add_", "mul_")


def addresses(x):
    return torch.arange(len(memory_of(x))).as_strided(x.shape, x.stride(), x.storage_offset()).contiguous()


def is_well_defined(x, y):
    """Whether the result of writing x from y does not depend on the order of the elements."""
    written = addresses(x)
    if written.unique().numel() < x.numel():
        return False
    return not torch._C._is_alias_of(x, y) or not torch.isin(addresses(y), written).any()


def is_refused(write, x, y):
    """Tried on a copy of their memory."""
    memory = memory_of(x).clone()
    x, y = (
        memory.as_strided(t.shape, t.stride(), t.storage_offset()) if torch._C._is_alias_of(t, x) else t for t in (x, y)
    )
    try:
        write(x, y)
    except RuntimeError as error:
        return "single memory location" in str(error)
    return False


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(300 if FULL else 30))
def test_a_random_program_of_views_and_writes(device, seed):
    rng = random.Random(seed)
    dtype = rng.choice((torch.float32, torch.float32, torch.int64, torch.float16, torch.float64, torch.int16))
    sizes = [rng.choice((1, 2, 3, 4, 4, 6, 18)) for _ in range(rng.randint(1, 3))]
    bases = [laid_out(torch.randint(10, sizes).to(dtype), rng.choice(LAYOUTS), rng) for _ in range(2)]
    pairs = [(base, twin_on(device, base)) for base in bases]
    for _ in range(40):
        x, there = rng.choice(pairs)
        if rng.random() < 0.5:
            name, args = draw_view(x, rng)
            pairs.append((getattr(x, name)(*args), getattr(there, name)(*args)))
            assert_same(pairs[-1][1], pairs[-1][0])
            assert strides_of(pairs[-1][1]) == strides_of(pairs[-1][0])
            continue
        # Another view of the same sizes: one that there is, or one shifted by an element.
        shifted = [t.as_strided(t.shape, t.stride(), max(t.storage_offset() - 1, 0)) for t in (x, there)]
        fresh = laid_out(torch.randint(10, x.shape).to(dtype), rng.choice(LAYOUTS), rng)
        sources = [pair for pair in pairs if pair[0].shape == x.shape] + [(fresh, twin_on(device, fresh))] * 2
        y, y_there = rng.choice(sources + ([] if shifted[0].isnan().any() else [shifted]))
        name = rng.choice(list(WRITES))
        if is_refused(WRITES[name], x, y):
            if name in REFUSING:
                with pytest.raises(RuntimeError, match="memory location"):
                    WRITES[name](there, y_there)
        elif is_well_defined(x, y) or (y is x and is_well_defined(x, fresh)):
            WRITES[name](x, y)
            WRITES[name](there, y_there)
        assert_same(memory_of(there), memory_of(x))


@pytest.mark.filterwarnings("ignore:Casting complex", "ignore:Weft cannot run")
@pytest.mark.parametrize("direction", ["up", "down", "within"])
def test_copies_with_any_strides_dtypes_and_broadcast(device, allow_fallbacks, direction):
    rng = random.Random(direction)
    for source_type, target_type in list(itertools.product(DTYPES, DTYPES)) * (5 if FULL else 1):
        sizes = [rng.choice((0, 1, 2, 3, 3, 5, 5, 17)) for _ in range(rng.randint(0, 4))]
        smaller = [rng.choice((1, size, size)) for size in sizes[rng.randint(0, 1) :]]
        source = laid_out((torch.rand(smaller) * 100).to(source_type), rng.choice(LAYOUTS), rng)
        source = source.expand(sizes) if rng.random() < 0.3 else source
        target = laid_out(torch.zeros(sizes, dtype=target_type), rng.choice(LAYOUTS), rng)
        written = twin_on("cpu" if direction == "down" else device, target)
        written.copy_(source if direction == "up" else twin_on(device, source), non_blocking=rng.random() < 0.5)
        torch.weft.synchronize()
        torch.testing.assert_close(
            memory_of(written).cpu(), memory_of(target.copy_(source)), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_move_keeps_the_layout_that_a_copy_would(device, layout):
    x = laid_out(torch.randn(2, 3, 4, 5), layout, random.Random(0))
    assert x.to(device).stride() == twin_on(device, x).cpu().stride() == x.clone().stride()


def test_lazy_conjugates_and_negations_are_copied_resolved(device, allow_fallbacks):
    z = torch.randn(3, dtype=torch.complex64)
    for view in (torch.conj, lambda z: z.conj().imag):
        assert_same(view(z).to(device), view(z))
        assert_same(view(z.to(device)), view(z))


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.float8_e4m3fn])
def test_dtypes_that_the_engine_lacks_can_be_held(device, allow_fallbacks, dtype):
    x = torch.arange(12).view(3, 4).to(dtype).t()
    assert torch.equal(x.to(device)[1:].contiguous().cpu().float(), x[1:].float())


@pytest.mark.parametrize("pinned", [False, True])
def test_a_non_blocking_copy_outlives_its_source(device, pinned):
    copies = [torch.full((50_000,), i, pin_memory=pinned).to(device, non_blocking=True) for i in range(8)]
    back = [(x + 1).to("cpu", non_blocking=True) for x in copies]
    del copies
    torch.weft.synchronize()
    assert [x.unique().tolist() for x in back] == [[i + 1] for i in range(8)]


def test_resizing_keeps_the_values_and_the_views(device):
    x = torch.arange(6.0, device=device)
    view = x[2:4]
    x.resize_(5000)[3] = 9
    assert (x[:6].tolist(), view.tolist()) == ([0, 1, 2, 9, 4, 5], [2, 9])
    assert torch.empty(0, device=device).set_(x.untyped_storage(), 1, (2, 2), (1, 2)).tolist() == [[1, 9], [2, 4]]


@pytest.mark.filterwarnings("ignore:Weft cannot run")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_fallbacks_on_views(device, allow_fallbacks, layout):
    def program(x):
        x[1:, ::2].t().polygamma_(2)
        torch.linalg.inv(x[:3, :3] + 9 * torch.eye(3, device=x.device), out=x[3:, 3:].t())
        torch.special.zeta(x[0] + 2, x[0], out=x[0])
        return torch.fft.rfft(x[:, 1]).abs()

    x = laid_out(torch.rand(6, 6) + 1, layout, random.Random(0))
    there = twin_on(device, x)
    assert_same([program(there), memory_of(there)], [program(x), memory_of(x)], 1e-5)
