"""Compiled code draws the numbers that uncompiled code draws, and leaves the generator where that leaves it."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import torch_weft
from support import channels_last, moved, sliced, weft
from torch_weft._compile import schedule

LAYOUTS = {"channels_last": channels_last, "sliced": sliced, "transposed": lambda x: x.mT.contiguous().mT}


def outcome(function, x):
    """The results, the gradient, and the generators' states after each pass."""

    def states():
        return [torch.get_rng_state(), *([torch.weft.get_rng_state()] if x.device.type == "weft" else [])]

    torch.manual_seed(5)
    results = tree_leaves(function(x))
    found = [results, [result.stride() for result in results if result.device.type == "cpu"], states()]
    if ends := [result.sum() for result in results if result.requires_grad]:
        found += [torch.autograd.grad(ends, x), states()]
    return found


def assert_draws_alike(function, *inputs, **settings):
    compiled = weft(function, **settings)
    for x in inputs:
        torch.testing.assert_close(outcome(compiled, x), outcome(function, x))


def engine_runs(work):
    work()
    return moved("plan_hits", work)


def dropouts(x):
    kinds = (F.dropout, F.dropout2d, F.alpha_dropout, F.feature_alpha_dropout)
    results = [kind(x, 0.3, True) for kind in kinds] + [F.dropout(x * 2, 0.3, inplace=True)]
    results += [F.dropout(x, 1), F.dropout(x, 0), F.dropout(x[:0]).sum(), torch.native_dropout(x, 0.3, True)[0]]
    return [*results, F.rrelu(x, training=True), F.scaled_dot_product_attention(x, x, x, dropout_p=0.2)]


def factories(x):
    options = {"device": x.device}
    made = [torch.rand(x.shape[0] * 2, **options), torch.randn(20, **options), torch.randperm(x.shape[1], **options)]
    made += [torch.randint(x.shape[1] + 1, (9,), **options), torch.normal(1, 2, (3,), **options)]
    return [*made, torch.rand_like(x), torch.randn_like(x.exp()), torch.randint_like(x, 2, 9)]


def fills(x):
    calls = [("normal_",), ("uniform_", 1, 2), ("bernoulli_", 0.3), ("bernoulli_", x.sigmoid()), ("exponential_",)]
    calls += [("cauchy_",), ("log_normal_",), ("geometric_", 0.3)]
    gapped = x.clone()
    gapped[..., ::2].normal_()
    return [gapped, *(getattr(x.clone(), name)(*numbers) for name, *numbers in calls)]


def after_other_ops(x):
    """Each draw lands by the strides of its operand."""
    first = torch.zeros(1, dtype=torch.int64, device=x.device)
    written = [(x * 2).masked_fill_(x > 0, 1), (x * 2).cumsum_(1), (x * 2).tril_()]
    written += [(x * 2).index_add_(0, first, x[:1]), (x * 2).scatter_(0, first.expand_as(x[:1]), 3)]
    written[0][x < 0] = 2
    written += [torch.neg(x.contiguous(), out=x * 2), torch.randn(x.shape, out=x * 2), torch.rand(x.shape, out=x * 2)]
    written += [torch.randint(9, x.shape, out=x * 2), torch.randint(3, 9, x.shape, out=x * 2)]
    return [y + torch.rand_like(y) for y in (*written, x.roll(1, 2), F.logsigmoid(x), F.rrelu(x))]


def from_values(x):
    p = x.sigmoid()
    drawn = [p.bernoulli(), torch.bernoulli(p, 0.3), torch.normal(x, p), torch.rand(3, device=x.device)]
    drawn += [torch._sample_dirichlet(p), torch.binomial((p * 9).ceil(), p)]  # these have no meta kernels
    return [*drawn, torch.poisson(p * 5), torch.multinomial(p[0, 0], 2), torch._standard_gamma(p)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("function", [dropouts, factories, fills, after_other_ops, from_values])
def test_every_draw_is_eagers(function, layout):
    x = LAYOUTS[layout](torch.randn(2, 3, 4, 6)).requires_grad_(function is dropouts)
    assert_draws_alike(function, x, fullgraph=function is not after_other_ops)  # Dynamo refuses some out= tensors


@pytest.mark.parametrize("function", [dropouts, factories, fills, from_values])
def test_the_device_draws_alike_compiled_or_not(device, function):
    assert_draws_alike(function, channels_last(torch.randn(2, 3, 4, 6)).to(device).requires_grad_(function is dropouts))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dropout_scales_as_eager_does(dtype):
    drop, x = functools.partial(F.dropout, p=0.1), torch.randn(500, dtype=dtype, requires_grad=True)
    torch.testing.assert_close(outcome(weft(drop), x), outcome(drop, x), rtol=0, atol=0)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="it may not trace dropout of complex numbers")
@pytest.mark.filterwarnings("ignore:Weft cannot run")
def test_dropout_of_complex_numbers(allow_fallbacks):
    x = torch.randn(40, dtype=torch.complex64)
    assert_draws_alike(lambda x: F.dropout(x), x)


def layers(x):
    for _ in range(4):
        x = F.dropout(x @ x.mT @ x, 0.2).tanh() + torch.randn(x.shape[0] + 1, 1, x.shape[2])[1:]
    return x


@pytest.mark.parametrize("dynamic", [False, True])
def test_draws_do_not_cut_the_graph(dynamic):
    inputs = [torch.randn(size, 3, 5) / 4 for size in (2, 4)]
    assert_draws_alike(layers, *inputs, dynamic=dynamic)
    assert engine_runs(functools.partial(weft(layers, dynamic=dynamic), inputs[0])) == 1
    assert torch_weft.stats()["fallbacks"] == 0


def test_only_so_much_is_drawn_ahead(monkeypatch):
    monkeypatch.setattr(schedule, "_MOST_BYTES_DRAWN_AHEAD", 100)
    x = torch.randn(2, 3, 5) / 4
    assert_draws_alike(layers, x)
    assert engine_runs(functools.partial(weft(layers), x)) > 1


class Noisy(torch.autograd.Function):
    """It draws for its backward pass, in it, and for nobody."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(torch.rand_like(x))
        return x * 2

    @staticmethod
    def backward(context, tangent):
        torch.rand(7)
        return tangent * context.saved_tensors[0] + torch.randn(tangent.shape)


def with_unread_draws(x):
    torch.randn(3)
    x.detach().clone().uniform_()
    return F.dropout(Noisy.apply(x)) + torch.rand(x.shape)


@pytest.mark.parametrize("training", [False, True])
def test_draws_that_no_output_reads_are_made_in_their_turn(training):
    assert_draws_alike(with_unread_draws, torch.randn(40, requires_grad=training))


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("partitioner", ["weft", "pytorch"])
def test_a_checkpoint_draws_once(monkeypatch, use_reentrant, partitioner):
    def function(x):
        inner = checkpoint(lambda x: F.dropout(x * x) * torch.rand(40), x, use_reentrant=use_reentrant)
        return with_unread_draws(inner)

    def gradient(route):
        x = torch.arange(40.0, requires_grad=True)
        torch.manual_seed(5)
        route(x).sum().backward()
        return x.grad, torch.get_rng_state()

    if partitioner == "pytorch":
        monkeypatch.setattr("torch_weft._compile.backend.partition", lambda *_: None)
    torch.testing.assert_close(gradient(weft(function)), gradient(function))


def test_a_generator_of_the_users_own():
    generator = torch.Generator()

    def function(x):
        return F.dropout(x) * torch.rand(40, generator=generator), torch.empty(30).normal_(generator=generator)

    found, x = [], torch.randn(40, requires_grad=True)
    for route in (weft(function, fullgraph=False), function):
        generator.manual_seed(2)
        found.append([outcome(route, x), generator.get_state()])
    torch.testing.assert_close(*found)


@pytest.mark.filterwarnings("ignore:Weft cannot run")
def test_a_custom_op_draws_in_its_turn(allow_fallbacks):
    @torch.library.custom_op("weft_test::jitter", mutates_args=())
    def jitter(x: torch.Tensor) -> torch.Tensor:
        return x + torch.rand_like(x)

    jitter.register_fake(torch.empty_like)
    assert_draws_alike(lambda x: F.dropout(jitter(x.sin())), torch.randn(40))


@pytest.mark.filterwarnings("ignore:Weft cannot run")
def test_a_draw_whose_size_depends_on_the_data(allow_fallbacks):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_draws_alike(lambda x: F.dropout(x[x > 0]) + torch.rand(1), torch.randn(40))
