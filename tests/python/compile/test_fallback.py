"""Ops that Weft lacks run in PyTorch."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import torch_weft
from support import assert_close, channels_last, check, moved, weft

pytestmark = [pytest.mark.usefixtures("allow_fallbacks"), pytest.mark.filterwarnings("ignore:Weft cannot run")]

strides_seen = []


@torch.library.custom_op("weft_test::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    strides_seen.append(x.stride())
    return x * 3


triple.register_fake(lambda x: x * 3)
triple.register_autograd(lambda context, tangent: triple(tangent))


@torch.library.custom_op("weft_test::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


def test_one_warning_and_a_count_of_each_run():
    run, x = weft(lambda x: triple(triple(x.sin()) + 1)), torch.randn(4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert_close(run(x), (x.sin() * 3 + 1) * 3)
    assert len([warning for warning in caught if "weft_test.triple" in str(warning.message)]) == 1
    assert torch_weft.stats()["fallbacks"] == 6


def test_the_policy_applies_to_graphs_that_are_already_compiled(monkeypatch):
    run, x = weft(lambda x: triple(x.add_(1))), torch.zeros(4)
    run(x)
    monkeypatch.setenv("WEFT_FALLBACK", "error")
    with pytest.raises(NotImplementedError, match=r"WEFT_FALLBACK=error.*weft_test\.triple"):
        run(x)
    assert x.tolist() == [1] * 4


def test_independent_fallbacks_share_the_engine_graphs_around_them():
    def function(x):
        return triple(x.sin()) + triple(x.cos()) + triple(x)

    run, x = weft(function), torch.randn(4)
    assert_close(run(x), function(x))
    assert moved("plan_hits", lambda: run(x)) <= 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_fallback_sees_eagers_strides(dynamic):
    def function(x, w):
        y = F.conv2d(x, w)
        return triple(y.transpose(0, 3)), triple(y[:, ::2]), triple(y.sum(0).expand(2, -1, -1, -1))

    inputs = channels_last(torch.randn(2, 3, 6, 7)), torch.randn(4, 3, 3, 3)
    strides_seen.clear()
    assert_close(weft(function, dynamic=dynamic)(*inputs), function(*inputs))
    assert strides_seen[:3] == strides_seen[3:]


def test_a_fallback_in_the_backward_gets_the_traced_strides():
    x = torch.randn(3, 4, requires_grad=True)
    y = weft(lambda x: triple(x))(x)
    assert moved("layout_copies", lambda: y.sum().backward()) == 1
    assert strides_seen[-1] == (4, 1)
    assert x.grad.eq(3).all()


def test_gradients_through_fallbacks():
    def function(x, w):
        h = triple((x @ w).tanh())
        return torch.linalg.inv(h.t() @ h + torch.eye(4)).sin(), torch.fft.rfft(h).abs()

    check(function, torch.randn(6, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True))


def test_an_op_that_writes():
    def function(x, y):
        z = y * 2
        bump(z)
        bump(x)
        return x * z

    check(function, torch.randn(4), torch.randn(4))


def test_a_warning_names_the_op_and_not_what_tracing_wraps_it_in(monkeypatch):
    def function(x):
        y = x * 2
        bump(y)
        return y

    monkeypatch.setenv("WEFT_FALLBACK", "error")
    with pytest.raises(RuntimeError, match=r"cannot run weft_test\.bump"):
        weft(function)(torch.randn(4))


def test_a_fallback_reads_an_input_before_it_is_written():
    def function(x):
        y = triple(triple(x.sin()).cos() + 1), triple(x)
        x.zero_()
        return y

    check(function, torch.randn(4))


@pytest.mark.parametrize("training", [False, True])
def test_sizes_that_depend_on_the_data(training):
    def function(x):
        positive = x[x > 0]
        return (positive * 2).exp().sum(), x.new_ones(positive.shape[0] + 1).cumsum(0)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        run = weft(function)
        for x in (torch.randn(9), torch.randn(9), -torch.ones(9)):
            check(function, x.requires_grad_(training), compiled=run)


def test_numbers_that_depend_on_the_data():
    def function(x, count):
        n = count.item()
        torch._check(n >= 0)
        return x * x.max().item() + torch.ones(n).sum()

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        run = weft(function)
        for count in (3, 5):
            check(function, torch.randn(4), torch.tensor(count), compiled=run)


@pytest.mark.parametrize("training", [False, True])
def test_a_higher_order_op(training):
    def function(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y * 2, (x.exp(),)) + 1

    run = weft(function)
    for sign in (1, -1):
        x = (sign * torch.rand(4)).requires_grad_(training)
        check(lambda x: (x.exp().sin() if x.sum() > 0 else x.exp() * 2) + 1, x, compiled=run)


def test_dtypes_and_lazy_bits_that_weft_lacks():
    def function(z, conjugate, x):
        return (z * z).real + 1, conjugate.clone(), conjugate.imag * 2, x.to(torch.float8_e4m3fn).float() * 2

    z, x = torch.randn(4, dtype=torch.complex64), torch.randn(4)
    assert_close(weft(function)(z, z.conj(), x), function(z, z.conj(), x))


def test_as_strided_sees_between_an_inputs_elements():
    check(lambda x: x.as_strided((12,), (1,)) + 1, torch.arange(24.0)[2:10:2])


def test_another_device():
    y = weft(lambda x: x.sin().t() + torch.ones(3, device="meta"))(torch.empty(3, 4, device="meta"))
    assert (y.device.type, y.shape) == ("meta", (4, 3))


def test_another_default_dtype():
    def function(counts, x):
        return counts / 3, counts.sin(), counts > 2**24 + 0.5, torch.ones(3) / 3, torch.tensor(0.1) + x

    torch.set_default_dtype(torch.float64)
    try:
        inputs = torch.tensor([1, 2, 2**24 + 1]), torch.randn(3)
        torch.testing.assert_close(weft(function)(*inputs), function(*inputs), rtol=1e-12, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)
