"""Outputs have eager's values, strides and aliases, and written inputs end up as in eager."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from support import assert_close, channels_last, check, conv_block, sliced, weft

LAYOUTS = {"contiguous": torch.Tensor.contiguous, "channels_last": channels_last, "sliced": sliced}


def shares_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("training", [False, True])
def test_strides_are_eagers(layout, training):
    def function(x, w):
        return (
            F.conv2d(x, w).relu(),
            x.cos().permute(2, 0, 3, 1),
            x.contiguous() + 1,
            x.exp()[:, 1::2, :, 2],
            x.sum(1, keepdim=True).expand(-1, 3, -1, -1),
            x.mean((2, 3), keepdim=True),
            x.tanh().flatten(1),
        )

    check(function, LAYOUTS[layout](torch.randn(2, 4, 5, 6)).requires_grad_(training), torch.randn(3, 4, 3, 3))


@pytest.mark.parametrize("training", [False, True])
def test_aliases_are_eagers(training):
    def function(x):
        y = x * 2
        return x, x[1], y, y.t(), y[1:], y.clone(), x * 2, x.clone()

    x = torch.randn(3, 4, requires_grad=training)
    check(function, x)
    got, want = weft(function)(x), function(x)
    for ours, theirs in zip(got, want, strict=True):
        assert [shares_memory(ours, other) for other in got] == [shares_memory(theirs, other) for other in want]


def test_outputs_are_ordinary_tensors():
    y = weft(lambda x: x + 1)(torch.zeros(4))
    assert y.resize_(1000)[:4].tolist() == [1] * 4


def test_an_output_may_be_written_before_the_backward():
    def function(x, w):
        y = x @ w
        return y, (y + 1).sin()

    def gradient(route):
        w = torch.full((4, 4), 0.5, requires_grad=True)
        x = torch.arange(24.0).view(2, 3, 4)
        y, z = route(x, w)
        return torch.autograd.grad((y.relu_() * z).sum(), w)

    assert_close(gradient(weft(function)), gradient(function))


def test_an_input_that_eager_does_not_save_may_be_written_before_the_backward():
    x, w = torch.randn(8), torch.randn(8, requires_grad=True)
    want = x + 1
    y = weft(lambda x, w: (x + 1) * w)(x, w)
    x.zero_()
    assert_close(torch.autograd.grad(y.sum(), w)[0], want)


def test_writing_a_saved_output_is_noticed():
    y = weft(torch.exp)(torch.randn(4, requires_grad=True))
    y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_results_survive_later_calls():
    model = conv_block()
    eager, run = copy.deepcopy(model), weft(model)
    batches = torch.randn(3, 2, 8, 6, 6)
    got, want = [run(x) for x in batches], [eager(x) for x in batches]
    for outputs in (got, want):
        torch.stack(outputs).prod(0).sum().backward()
    assert_close(got, want)
    assert_close([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])
    assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_are_written(layout, dynamic):
    def function(x, y):
        before = x * 3
        x[:, 1].add_(y[:, 0])
        y.copy_(x.flip(3))
        x.mul_(2)
        return before, x[1:, :, ::2], y

    check(function, LAYOUTS[layout](torch.randn(2, 3, 4, 5)), torch.randn(2, 3, 4, 5), dynamic=dynamic)


def test_inputs_may_swap():
    def swap(x, y):
        kept = x.clone()
        x.copy_(y)
        y.copy_(kept.t())

    check(swap, torch.randn(5, 5), torch.randn(5, 5))


def test_a_write_moves_the_version():
    w, x = torch.randn(4, requires_grad=True), torch.randn(4)
    loss = (w * x).sum()
    weft(lambda x: x.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_saved_input_is_saved_as_it_was_read():
    def function(x, w):
        y = x.clone() * w
        x.add_(1)
        return y

    check(function, torch.randn(6), torch.randn(6, requires_grad=True))


def test_a_write_to_an_input_that_needs_a_gradient():
    def function(x):
        y = x.clone().sin()
        x.mul_(3)
        return y, x[1:]

    run = weft(function)
    check(lambda x: function(x * 1), torch.randn(4, 3, requires_grad=True), compiled=lambda x: run(x * 1))


def test_inputs_that_overlap():
    def function(a, b):
        a.add_(1)
        return a[:3] * b[:3]

    run = weft(function)
    check(lambda x: function(x, x), torch.randn(6), compiled=lambda x: run(x, x))
    torch._dynamo.reset()
    check(lambda x: function(x[:4], x[2:]), torch.randn(6), compiled=lambda x: run(x[:4], x[2:]))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_as_strided_sees_eagers_memory(layout, dynamic):
    def function(x):
        y = x.sin()
        return y.as_strided((3, 4), (7, 2), 5) + 1, y[0].as_strided((2, 50), (60, 1)) * 2

    check(function, LAYOUTS[layout](torch.randn(2, 3, 4, 5)), dynamic=dynamic)


def test_constants_are_not_shared_with_the_caller():
    run = weft(lambda x: (x + torch.tensor([1.0, 2.0]), torch.tensor([3, 4])))
    run(torch.ones(2))[1].zero_()
    assert [y.tolist() for y in run(torch.ones(2))] == [[2, 3], [3, 4]]


def test_empty_and_scalar_tensors():
    def function(x, s):
        return x.exp() * s, x.sum(), s.sin()

    check(function, torch.randn(0, 3, requires_grad=True), torch.tensor(0.5, requires_grad=True))


def test_every_dtype_crosses_unchanged():
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
    tensors = [(torch.rand(3, 4) * 3).floor().to(getattr(torch, name)) for name in names.split()]
    check(lambda *tensors: [x.t().contiguous() for x in tensors], *tensors)


def test_inference_mode():
    model, x = conv_block().eval(), torch.randn(2, 8, 5, 5)
    with torch.inference_mode():
        assert_close(weft(model)(x), model(x))


def test_autocast():
    layer, x = torch.nn.Linear(8, 4), torch.randn(3, 8)
    with torch.autocast("cpu", torch.bfloat16):
        got, want = weft(layer)(x), layer(x)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), layer.weight) for y in (got, want)))


def test_an_explicit_storage_offset_holds_when_the_input_moves():
    def function(x):
        return x.as_strided((3,), (2,), 5) + 1

    compiled = torch.compile(function, backend="weft")
    storage = torch.arange(40.0)
    for start in (0, 4, 2):
        x = storage[start : start + 20]
        assert torch.equal(compiled(x), function(x))


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_of_a_permuted_tensor_has_eagers_strides(training):
    def function(x, mean, variance):
        orders = [(1, 0, 2, 3), (3, 0, 1, 2), (1, 0, 3, 2)]
        results = [F.batch_norm(x.permute(order), mean, variance, training=training).relu() for order in orders]
        return [*results, F.batch_norm(x[..., 0].permute(2, 0, 1), None, None, training=True)]

    check(function, torch.randn(3, 4, 5, 6, requires_grad=training), torch.zeros(3), torch.ones(3))


def test_a_chain_of_views_may_be_longer_than_the_stack():
    def function(x, y):
        a, b, c = x, x.exp(), y.add_(1)
        for _ in range(250):
            a, b, c = a[1:], b[1:], c[1:]
        return a * 2, b, c

    check(function, torch.randn(260), torch.randn(260))


def test_a_range_between_tensors_has_the_default_dtype():
    def function(ends):
        return torch.linspace(ends[0], ends[1], 4), torch.logspace(0, ends[1], 3)

    torch.set_default_dtype(torch.float64)
    try:
        check(function, torch.tensor([1, 2], dtype=torch.float32))
    finally:
        torch.set_default_dtype(torch.float32)


def test_fake_tensors_give_fake_results():
    run = weft(lambda x: x @ x.t())
    run(torch.ones(3, 5))
    with torch._subclasses.FakeTensorMode():
        x = torch.ones(3, 5)
        assert run(x).shape == (3, 3)
    assert run(x).shape == (3, 3)


def test_an_explicit_storage_offset_holds_inside_nested_checkpoints():
    def inner(x):
        return x.as_strided((2,), (3,), 7).sin()

    def function(x):
        return checkpoint(lambda x: checkpoint(inner, x, use_reentrant=False) * 2, x, use_reentrant=False)

    compiled, storage = weft(function), torch.randn(30, requires_grad=True)
    for start in (0, 5, 2):
        got, want = (run(storage[start : start + 15]) for run in (compiled, function))
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), storage) for y in (got, want)))
