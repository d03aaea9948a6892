"""Values, numbers and errors at the edges of the op table, compiled and on the device. The CPU is the oracle."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F

from support import channels_last, weft

INF, NAN = math.inf, math.nan


@pytest.fixture(params=["compile", "device"])
def run(request, device):
    """Calls a function of CPU tensors by one route, and gives its results on the CPU."""

    def on_device(function, *inputs):
        results = function(*(x.to(device) for x in inputs))
        return results.cpu() if torch.is_tensor(results) else tuple(x.cpu() for x in results)

    return on_device if request.param == "device" else lambda function, *inputs: weft(function)(*inputs)


def assert_equal(got, want, rtol=0.0):
    torch.testing.assert_close(got, want, rtol=rtol, atol=0, equal_nan=True)


@pytest.mark.parametrize("source", [torch.float32, torch.float64, torch.float16])
def test_floats_beyond_an_integers_range(run, source):
    def converted(x):
        return tuple(x.to(dtype) for dtype in (torch.uint8, torch.int16, torch.int32, torch.int64))

    x = torch.tensor([INF, -INF, NAN, 3e9 + 1024, -3e9 - 1024, 2.0**31, 1e19, -1e19, 300.5, -1.5]).to(source)
    assert_equal(run(converted, x), converted(x))


@pytest.mark.parametrize("axis", [0, 1])
def test_spread_at_every_magnitude(run, axis):
    def spreads(x):
        return (*torch.std_mean(x, axis), x.var(axis))

    x = (torch.randn(71, 50) + 3) * torch.logspace(-35, 35, 71)[:, None]
    x = x if axis else x.t().contiguous()
    *got, variance = run(spreads, x)
    *want, exact = (y.float() for y in spreads(x.double()))
    assert_equal(got, want, 1e-5)
    torch.testing.assert_close(variance, exact, rtol=1e-5, atol=1e-43)


@pytest.mark.parametrize("sizes", [(3, 40, 1), (300, 40, 1), (2, 40, 70)])
def test_an_infinity_makes_the_mean_infinite(run, sizes):
    def means(x):
        running = x.new_zeros(40)
        F.batch_norm(x, running, x.new_ones(40), training=True, momentum=0.5)
        return running * 2, torch.var_mean(x, (0, 2))[1]

    x = torch.randn(sizes) + 5
    x[0, 0, 0] = x[-1, 1, -1] = x[0, 3, 0] = INF
    x[1, 2, 0] = x[-1, 3, 0] = -INF
    assert_equal(run(means, x), (x.mean((0, 2)),) * 2, 1e-5)


def test_maxima_pass_over_the_nans_that_the_cpus_do(run):
    def maxima(x, bags):
        return F.embedding_bag(bags, x, mode="max"), torch.cdist(x, x[2:], p=INF), F.pdist(x, p=INF)

    x, bags = torch.randn(4, 3), torch.tensor([[0, 1, 2], [1, 0, 3], [3, 2, 0]])
    x[0, 1] = NAN
    assert_equal(run(maxima, x, bags), maxima(x, bags))


@pytest.mark.parametrize(
    ("dtype", "call"),
    [
        (torch.float32, lambda x: x.clamp(max=1e60)),
        (torch.float16, lambda x: x.clamp_min(-1e6)),
        (torch.int8, lambda x: x.clamp(min=200)),
        (torch.uint8, lambda x: x.clamp_max(-1)),
        (torch.float16, lambda x: F.hardtanh(x, -1e6, 1e6)),
        (torch.int8, lambda x: F.threshold(x, 1, 1000)),
        (torch.float32, lambda x: F.leaky_relu(x, 1e60)),
        (torch.int16, lambda x: x.add(x, alpha=2**20)),
        (torch.int8, lambda x: torch.where(x > 1, x, 1000)),
    ],
)
def test_a_number_that_the_dtype_cannot_hold_is_refused(run, dtype, call):
    with pytest.raises(RuntimeError, match=r"holds|overflow|range"):
        run(call, torch.arange(4).to(dtype))


def test_bounds_that_have_no_effect_are_taken(run):
    x = torch.tensor([-128, 0, 127], dtype=torch.int8)
    assert_equal(run(lambda x: (x.clamp(-999, 999), x.float().clamp(-INF, INF)), x), (x, x.float()))


@pytest.mark.parametrize("activation", [F.elu, F.celu])
def test_a_negative_alpha_has_a_gradient_only_out_of_place(run, activation):
    x = torch.tensor([-2.0, -0.1, 1], requires_grad=True)
    (got,) = torch.autograd.grad(run(lambda x: activation(x * 1, -0.5), x).sum(), x)
    assert_equal(got, torch.autograd.grad(activation(x, -0.5).sum(), x)[0], 1e-5)
    with pytest.raises(RuntimeError, match="negative"):
        run(lambda x: activation(x * 1, -0.5, inplace=True), x).sum().backward()


def test_a_transposed_convolution_with_an_empty_result(run):
    inputs = [torch.randn(sizes, requires_grad=True) for sizes in ((2, 3, 4, 1), (3, 2, 3, 2), (2,))]
    y = run(lambda *inputs: F.conv_transpose2d(*inputs, padding=1), *inputs)
    assert y.shape == (2, 2, 4, 0)
    assert_equal(torch.autograd.grad(y.sum(), inputs), [torch.zeros_like(x) for x in inputs])


BAD_INDICES = {
    "gather": lambda x, at: x.gather(0, at[None]),
    "scatter": lambda x, at: x.scatter(0, at[None], 1),
    "index_add": lambda x, at: x.index_add(0, at, x[:1]),
    "embedding": lambda x, at: F.embedding(at, x),
    "embedding_bag": lambda x, at: F.embedding_bag(at[None], x),
    "index": lambda x, at: x[at],
}
BAD_ARGUMENTS = {
    "one_hot": lambda x, at: F.one_hot(at, 3),
    "topk": lambda x, at: x.topk(9),
    "max of nothing": lambda x, at: x[:0].max(),
    "max along nothing": lambda x, at: x[:0].max(0),
    "norm of nothing": lambda x, at: torch.linalg.vector_norm(x[:0], INF),
    "float indices": lambda x, at: x[x[0]],
    "indices that do not broadcast": lambda x, at: x[at.repeat(2), at.repeat(3)],
    "a matrix of indices": lambda x, at: x.index_select(0, at[None]),
    "too few slices": lambda x, at: x.index_copy(0, at.repeat(2), x[:1]),
}


def cpus_error(call):
    inputs = torch.ones(3, 4), torch.tensor([7])
    with pytest.raises((IndexError, RuntimeError)) as raised:
        call(*inputs)
    return raised.type, inputs


@pytest.mark.parametrize("call", BAD_INDICES.values(), ids=BAD_INDICES)
def test_a_bad_index_raises_the_cpus_type(run, call):
    kind, inputs = cpus_error(call)
    with pytest.raises(kind, match="index 7") as raised:
        run(call, *inputs)
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), kind)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float32, torch.float64], ids=str)
def test_single_elements_are_gathered_up_to_both_ends(run, dtype):
    def gathered(x, at):
        return x[::2][at]

    x, at = torch.arange(10).to(dtype), torch.arange(-5, 5).repeat(100)
    assert torch.equal(run(gathered, x, at), gathered(x, at))
    for beyond in (5, -6, 2**63 - 1, -(2**63)):
        at[-1] = beyond
        with pytest.raises(IndexError, match=f"index {beyond} "):
            run(gathered, x, at)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_copies_of_short_floats_keep_every_bit(run, dtype):
    def copied(x):
        return torch.cat([x, x.t(), x.flip(1), x[:, ::2], x[:, :1].expand(-1, 70)], 1)

    bits = torch.arange(-(2**15), 2**15).short().view(256, 256)
    assert torch.equal(run(copied, bits.view(dtype)).view(torch.int16), copied(bits))


@pytest.mark.parametrize("call", BAD_ARGUMENTS.values(), ids=BAD_ARGUMENTS)
def test_a_bad_argument_raises_the_cpus_type_on_the_device(device, call):
    kind, inputs = cpus_error(call)
    with pytest.raises(kind):
        call(*(x.to(device) for x in inputs))


def test_shuffled_and_unpooled_images_stay_channels_last_when_compiled_on_the_device(device):
    def spread_out(x, positions):
        return F.pixel_shuffle(x, 2), F.max_unpool2d(x, positions, 2)

    inputs = F.max_pool2d(channels_last(torch.randn(2, 8, 4, 6)), 2, return_indices=True)
    got, want = weft(spread_out)(*(x.to(device) for x in inputs)), spread_out(*inputs)
    torch.testing.assert_close(got, want, check_device=False, check_stride=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("sizes", [(2, 3, 5), (2, 37, 150)], ids=str)
def test_quarter_turns(run, dtype, sizes):
    def turned(x):
        return tuple(x.rot90(k, [1, 2]).contiguous() for k in (1, 2, 3))

    x = torch.randint(100, sizes).to(dtype)
    assert_equal(run(turned, x), turned(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_nan_in_any_lane_is_the_extreme(run, dtype):
    x = torch.randn(70, 64, dtype=dtype).diagonal_scatter(torch.full((64,), NAN, dtype=dtype))
    assert_equal(run(lambda x: (x.amax(1), x.amin(1)), x), (x.amax(1), x.amin(1)))
