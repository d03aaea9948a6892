"""One plan serves many lengths, and what lies in the padding never shows."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from support import FULL, assert_close
from support.optimized import Lambda, agrees, entry_of, plans, refusals, twin
from torch_weft._optimize import sizes

pytestmark = pytest.mark.usefixtures("no_grad")
WEIGHT, TABLE = torch.randn(8, 8) / 3, torch.randn(60, 8)


def positions(x):
    return torch.arange(x.shape[1])


def attend(x, **settings):
    heads = x.view(*x.shape[:2], 2, 4).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, **settings).transpose(1, 2).flatten(2)


# Each keeps a [batch, length, 8] so. The first turns the zeros in the padding into NaN.
PADDED = {
    "poison": lambda x: x * (x.abs().sum(-1, keepdim=True) + 0).log().mul(0).add(1),
    "linear": lambda x: F.linear(x, WEIGHT, WEIGHT[0]),
    "norm": lambda x: F.layer_norm(x, (8,)) + F.rms_norm(x, (8,)),
    "sum": lambda x: x + x.sum(1, keepdim=True) / x.shape[1],
    "mean": lambda x: x - x.mean((1, 2), keepdim=True) + x.mean(),
    "extremes": lambda x: x + x.amax(1, keepdim=True) + x.amin(1, keepdim=True),
    "any": lambda x: x + (x > 2).any(1, keepdim=True) + (x > -2).all(1, keepdim=True),
    "softmax": lambda x: x.softmax(1) + x.log_softmax(1),
    "cumsum": lambda x: x.cumsum(1) / (positions(x)[:, None] + 1),
    "ends": lambda x: x + x[:, -1:] + x[:, 0, None] + x[:, -2, None],
    "shift": lambda x: torch.cat([x[:, 1:], x[:, :1]], 1),
    "join": lambda x: torch.cat([TABLE[:3].expand(x.shape[0], -1, -1), x], 1)[:, : x.shape[1]],
    "table": lambda x: x + TABLE[: x.shape[1]] + F.embedding(59 - positions(x), TABLE),
    "index": lambda x: x[:, -1 - positions(x)],
    "attention": attend,
    "causal": lambda x: attend(x, is_causal=True),
    "window": lambda x: attend(x, attn_mask=(positions(x)[:, None] - positions(x)).abs() < 3),
    "scores": lambda x: (x @ x.mT).tril().softmax(-1) @ x,
    "halves": lambda x: torch.cat([-x[..., 4:], x[..., :4]], -1) * x.chunk(2, -1)[0].repeat(1, 1, 2),
    "rows": lambda x: (x.transpose(0, 1).reshape(-1, 8) @ WEIGHT).view(x.shape[1], -1, 8).transpose(0, 1) + 0,
}
# These mix the live elements with the dead in ways that have no rule, and get a plan for each length.
EXACT = {
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(1, 1),
    "sort": lambda x: x.sort(1).values,
    "variance": lambda x: x / (x.var(1, keepdim=True) + 1),
    "reshape": lambda x: x.mT.reshape(x.shape),
    "convolution": lambda x: F.conv1d(x.mT, WEIGHT[..., None].expand(8, 8, 3), padding=1).mT + 0,
    "pad": lambda x: F.pad(x, (0, 0, 0, 2))[:, 2:],
    "steps": lambda x: x + x[:, ::2].sum(1, keepdim=True),
}


@pytest.mark.parametrize("name", [*PADDED, *EXACT])
@pytest.mark.parametrize("batch", [1, 3])
def test_each_rule(name, batch):
    layer = (PADDED | EXACT)[name]
    model = twin(Lambda(lambda x: layer(PADDED["poison"](x))))
    for length in (20, 58, 57, 59):
        assert agrees(model, torch.randn(batch, length, 8)).shape == (batch, length, 8)
    assert not refusals(model) and len(entry_of(model).traces) == 1
    assert (frozenset() in entry_of(model).traces[0]._variants) and plans() <= (4 if name in EXACT else 2)


@pytest.mark.parametrize("seed", range(200 if FULL else 20))
def test_random_programs(seed):
    rng = random.Random(seed)
    layers = rng.choices([*PADDED.values()] * 4 + [*EXACT.values()], k=rng.randint(2, 5))

    def program(x):
        for layer in (PADDED["poison"], *layers):
            x = layer(x).contiguous().tanh()
        return x

    model = twin(Lambda(program), freeze=rng.random() < 0.5)
    for _ in range(5):
        agrees(model, torch.randn(rng.choice([1, 2, 2, 19]), rng.randint(3, 60), 8))
    assert not refusals(model)


def test_an_index_past_the_live_end_raises():
    model = twin(Lambda(lambda x, index: x[index]))
    for length in (20, 21):
        agrees(model, torch.randn(length), torch.tensor([-1, 19]))
    for index in (21, -22):
        with pytest.raises(IndexError):
            model(torch.randn(21), torch.tensor([0, index]))


def grow(x, cache):
    cache[0] = torch.cat([cache[0], x], 1)
    return cache[0].sum(1)


def test_a_cache_grows_in_place():
    model, cache, places = twin(Lambda(grow)), [torch.randn(3, 5, 4)], set()
    for _ in range(600):
        x, before = torch.randn(3, 1, 4), cache[0].clone()
        assert_close(model(x, cache), before.sum(1) + x[:, 0])
        assert cache[0].equal(torch.cat([before, x], 1))
        places.add(cache[0].data_ptr())
    assert len(places) == plans() == 2


def test_a_cache_that_is_still_held_is_not_changed():
    model, cache = twin(Lambda(grow)), [torch.zeros(3, 5, 4)]
    model(torch.zeros(3, 1, 4), cache)
    branches = [[cache[0]], [cache[0]], [cache[0][:, :4]]]
    for value, branch in enumerate(branches, 1):
        model(torch.full((3, 1, 4), float(value)), branch)
    assert [float(branch[0].sum()) for branch in branches] == [12, 24, 36]
    branches[0][0].fill_(7)
    assert cache[0].count_nonzero() == 0 and branches[1][0].sum() == 24


def test_sizes_are_polynomials():
    rng = random.Random(0)

    def some(depth, values):
        if depth == 0:
            number = rng.randrange(3)
            return rng.choice([(sizes.symbol(number), values[number]), (number + 1, number + 1)])
        (a, x), (b, y) = some(depth - 1, values), some(depth - 1, values)
        choices = [(a + b, x + y), (a - b, x - y), (a * b, x * y), (sizes.applied("max", a, b), max(x, y))]
        choices += [(sizes.applied("floordiv", a, b), x // y), (sizes.applied("mod", a, b), x % y)] if y else []
        assert b == 0 or sizes.quotient(a * b, b) in (a, None)
        return rng.choice(choices)

    for _ in range(300):
        values = [rng.randint(2, 9) for _ in range(3)]
        size, value = some(3, values)
        assert sizes.evaluated(size, values) == sizes.compiled(repr(size))(values) == value
    a, b, c = map(sizes.symbol, range(3))
    assert sizes.solve([(b - a - 1, "=="), (3 * c - 9, "==")], 3) == ([a, a + 1, 3], frozenset())
    assert sizes.solve([(math.prod([a, b]) - c * c, "==")], 3)[1] == {0, 1, 2}
