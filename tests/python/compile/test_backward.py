"""Tangents, gradients, and what is saved for the backward pass."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import torch_weft
from support import TANGENTS, assert_close, channels_last, check, conv_block, copies_made, moved, weft
from torch_weft import _compat, _native


def saved_by(function, *inputs):
    """The dtypes of the saved tensors that have as many elements as the first input, apart from the inputs."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        weft(function)(*inputs)
    given = {tensor.data_ptr() for tensor in inputs}
    return [tensor.dtype for tensor in saved if tensor.numel() >= inputs[0].numel() and tensor.data_ptr() not in given]


@pytest.mark.parametrize("dynamic", [False, True])
def test_tangents_are_used_as_they_arrive(dynamic):
    model = conv_block()
    eager, run = copy.deepcopy(model), weft(model, dynamic=dynamic)
    x = channels_last(torch.randn(2, 8, 7, 7)).requires_grad_()
    for name, make in TANGENTS.items():
        y, got = run(x), []
        tangent = make(y.shape)
        assert copies_made(lambda: got.extend(torch.autograd.grad(y, (x, model[0].weight), tangent))) == 0, name  # noqa: B023
        assert_close(got, list(torch.autograd.grad(eager(x), (x, eager[0].weight), tangent)))


@pytest.mark.parametrize("layout", TANGENTS)
def test_a_reshaped_tangent(layout):
    def function(x, y):
        return x.exp().view(2, 3, 4, 5), y.view(2, 3, 4, 5) + 1

    inputs = [torch.randn(6, 20, requires_grad=True) for _ in range(2)]
    tangents = [TANGENTS[layout]((2, 3, 4, 5))] * 2
    assert_close(*(torch.autograd.grad(route(*inputs), inputs, tangents) for route in (weft(function), function)))


def test_tangents_that_memory_does_not_describe():
    x = torch.randn(5, requires_grad=True)
    y = weft(torch.sin)(x)
    for tangent in (torch._neg_view(torch.randn(5)), torch._efficientzerotensor(5)):
        assert_close(torch.autograd.grad(y, x, tangent, retain_graph=True)[0], x.cos() * tangent.clone())


def test_a_sparse_tangent():
    table, rows = torch.randn(5, 3, requires_grad=True), torch.tensor([1, 3, 1])
    loss = F.embedding(rows, weft(torch.sin)(table), sparse=True).sum()
    assert moved("layout_copies", loss.backward) == 1
    assert_close(table.grad, table.cos() * torch.tensor([0, 2, 0, 1, 0])[:, None])


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(context, tangent):
        return tangent * context.saved_tensors[0].cos()


def test_a_second_derivative_through_a_custom_function_is_refused():
    x = torch.randn(3, requires_grad=True)
    (gradient,) = torch.autograd.grad(weft(lambda x: Sine.apply(x))(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        gradient.sum().backward()


def test_a_copied_tangent_is_counted_where_pytorch_has_no_hook(monkeypatch):
    monkeypatch.setattr(_compat, "_metadata", list)
    x = torch.randn(3, 4, requires_grad=True)
    assert moved("layout_copies", lambda: weft(torch.sin)(x).sum().backward()) == 1
    assert_close(x.grad, x.cos())


def test_other_back_ends_keep_their_tangent_copies():
    def nop(graph, inputs):
        return make_boxed_func(graph)

    x = torch.randn(3, 4, requires_grad=True)
    weft(torch.sin)(x).sum().backward()
    y = torch.compile(lambda x: x.cos(), backend=lambda *graph: aot_module_simplified(*graph, fw_compiler=nop))(x)
    assert copies_made(lambda: torch.autograd.grad(y, x, torch.ones(()).expand(3, 4))) == 1


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_autograd_adopts_gradients_without_a_copy(memory_format):
    model = torch.nn.Sequential(conv_block(), torch.nn.Conv2d(8, 4, 1), torch.nn.Flatten(), torch.nn.Linear(100, 3))
    model.to(memory_format=memory_format)
    y = weft(model)(torch.randn(2, 8, 5, 5))
    tangent = torch.randn_like(y)
    with torch.profiler.profile() as profile:
        y.backward(tangent)
    assert "aten::copy_" not in {event.name for event in profile.events()}
    assert all(p.grad.is_contiguous(memory_format=memory_format) for p in model.parameters() if p.dim() == 4)


def test_gradients_accumulate_without_touching_each_other():
    a, b = (torch.randn(4, requires_grad=True) for _ in range(2))
    run = weft(lambda a, b: (a + b) * 2)
    for _ in range(3):
        run(a, b).sum().backward()
    assert a.grad.tolist() == b.grad.tolist() == [6] * 4


def test_retain_graph_after_a_backward_without_it():
    model, x = conv_block(), torch.randn(4, 8, 32, 32)
    run = weft(model)
    (want,) = torch.autograd.grad(run(x).square().sum(), model[0].weight)
    loss = run(x).square().sum()
    for _ in range(2):
        assert torch.equal(torch.autograd.grad(loss, model[0].weight, retain_graph=True)[0], want)


def test_saved_tensors_are_freed_during_the_backward(allow_fallbacks):
    in_use = []

    @torch.library.custom_op("weft_test::note_memory", mutates_args=())
    def note_memory(x: torch.Tensor) -> torch.Tensor:
        in_use.append(_native.memory_in_use())
        return x.clone()

    note_memory.register_fake(torch.empty_like)
    note_memory.register_autograd(lambda context, tangent: note_memory(tangent))

    def function(x, w):
        x = note_memory(x)
        for _ in range(12):
            x = (x @ w).tanh()
        return x.sum()

    x, w = torch.randn(4096, 64, requires_grad=True), torch.randn(64, 64)
    run = weft(function)
    with pytest.warns(UserWarning, match="note_memory"):
        run(x, w).backward()
    loss = run(x, w)
    after_forward = _native.memory_in_use()
    loss.backward()
    assert after_forward - in_use[-1] >= 10 * x.nbytes


@pytest.mark.parametrize("activation", [F.relu, lambda x: F.relu6(x, inplace=True)])
def test_a_normalised_activation_is_computed_again(activation):
    def function(x, w, scale, shift):
        return F.conv2d(activation(F.batch_norm(F.conv2d(x, w), None, None, scale, shift, True)), w)

    inputs = [torch.randn(shape, requires_grad=True) for shape in [(2, 4, 6, 6), (4, 4, 1, 1), 4, 4]]
    inputs[2:] = map(torch.nn.Parameter, inputs[2:])
    assert saved_by(function, *inputs) == [torch.float32]
    check(function, *inputs)


def test_a_residual_sum_is_saved():
    def function(x, w):
        return ((x @ w).tanh() + (x @ w.t()).tanh()) @ w

    assert len(saved_by(function, torch.randn(32, 4), torch.randn(4, 4, requires_grad=True))) == 3


def test_a_chain_is_computed_again_from_its_one_input():
    def function(x, w):
        h = x @ w
        return (0.5 * h * (1 + torch.tanh(0.8 * (h + 0.045 * h.pow(3))))) @ w

    inputs = torch.randn(32, 4), torch.randn(4, 4, requires_grad=True)
    assert saved_by(function, *inputs) == [torch.float32]
    check(function, *inputs)


def test_a_mask_is_saved_in_place_of_its_source():
    def function(x, w):
        h = x @ w
        return torch.where(h > 0, h, 0.0)

    assert saved_by(function, torch.randn(32, 4), torch.randn(4, 4, requires_grad=True)) == [torch.bool]


def test_a_long_chain():
    def function(x):
        for _ in range(60):
            x = x.sin() * 1.01
        return x

    check(function, torch.randn(7, requires_grad=True))


def test_a_checkpointed_region_saves_only_its_input():
    def region(x, w):
        return ((x @ w).tanh() @ w).softmax(-1) @ w

    def function(x, w):
        return checkpoint(region, checkpoint(region, x, w, use_reentrant=False), w, use_reentrant=False)

    inputs = torch.randn(32, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    assert len(saved_by(function, *inputs)) == 1
    check(function, *inputs)


def test_a_checkpointed_dropout_keeps_its_mask():
    x = torch.ones(1000, requires_grad=True)
    y = weft(lambda x: checkpoint(lambda x: F.dropout(x * x, 0.5), x, use_reentrant=False))(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


def test_a_custom_function_that_writes_in_its_backward():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x, seen):
            context.save_for_backward(seen)
            return x * 2

        @staticmethod
        def backward(context, tangent):
            context.saved_tensors[0].copy_(tangent)
            return tangent * 3, None

    x, seen, tangent = torch.randn(4, requires_grad=True), torch.zeros(4), torch.randn(4)
    weft(lambda x, seen: Scale.apply(x, seen))(x, seen).backward(tangent)
    assert_close((x.grad, seen), (tangent * 3, tangent))


def test_unused_outputs_and_inputs():
    x, unused = (torch.randn(4, requires_grad=True) for _ in range(2))
    weft(lambda x, y: (x.sin(), x.cos(), y.detach() + 1))(x, unused)[1].sum().backward()
    assert_close(x.grad, -x.sin())
    assert unused.grad is None


def test_the_backward_pass_reads_no_parameter_that_eager_does_not_save():
    def function(x, w, scale, shift, gain):
        y = F.conv2d(F.batch_norm(F.conv2d(x, w), None, None, scale, shift, True).relu(), w)
        return y * gain.exp().detach() + x * (x.new_ones(x.shape) + shift[0]).detach()

    def gradients(route):
        torch.manual_seed(0)
        inputs = [torch.nn.Parameter(torch.randn(shape)) for shape in [(2, 4, 6, 6), (4, 4, 1, 1), 4, 4, (2, 4, 6, 6)]]
        loss = route(*inputs).sum()
        with torch.no_grad():
            inputs[3].add_(1), inputs[4].add_(1)
        return torch.autograd.grad(loss, inputs[:4])

    assert_close(gradients(weft(function)), gradients(function))


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("by", ["its input, a leaf", "its input, which is computed", "a leaf behind its input"])
def test_a_second_derivative_is_right_or_refused_where_only_intermediates_are_saved(by):
    leaf = torch.randn(3, requires_grad=True)
    given = leaf if by == "its input, a leaf" else leaf + 1
    x = leaf if by == "a leaf behind its input" else given
    (gradient,) = torch.autograd.grad(weft(lambda x: (x * 2).exp().sum())(given), x, create_graph=True)
    assert_close(gradient, 2 * (2 * given).exp())
    assert_close(torch.autograd.grad((gradient + x).sum(), x)[0], 4 * (2 * given).exp() + 1)
    (gradient,) = torch.autograd.grad(weft(lambda x: Sine.apply(x * 2).sum())(given), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad((gradient + x).sum(), x)


@pytest.mark.filterwarnings("ignore:Weft cannot run")
@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_forward_mode_tangents_are_kept(allow_fallbacks, is_warm, training):
    def seeding(x):
        return forward_ad.make_dual(x, torch.ones(3)).sin()

    run, x = weft(lambda x: x.sin()), torch.randn(3, requires_grad=training)
    if is_warm:
        run(x)
    with forward_ad.dual_level():
        assert moved("fallbacks", lambda: run(x)) == 0
        for y in (run(forward_ad.make_dual(x, torch.ones(3))), weft(seeding)(x)):
            assert_close(forward_ad.unpack_dual(y).tangent, x.cos())


def test_a_dual_tangent_is_refused():
    x = torch.randn(3, requires_grad=True)
    y = weft(torch.sin)(x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="dual tensor"):
        torch.autograd.grad(y, x, forward_ad.make_dual(torch.ones(3), torch.ones(3)))


@pytest.mark.filterwarnings("ignore:Weft cannot run")
def test_a_backward_pass_with_an_ordered_effect(allow_fallbacks):
    class Solving(torch.autograd.Function):
        @staticmethod
        def forward(context, x, matrix):
            context.save_for_backward(matrix)
            return x + 1

        @staticmethod
        def backward(context, tangent):
            return torch.linalg.solve(context.saved_tensors[0], tangent), None

    check(lambda x, matrix: Solving.apply(x, matrix), torch.randn(3, requires_grad=True), torch.eye(3) + 0.2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("part", [lambda x, n: x[n], lambda x, n: x[:, 2 * n : 2 * n + 2]], ids=["rows", "columns"])
def test_the_gradients_of_a_loops_slices_share_one_tensor(part, dtype, tmp_path):
    def function(x):
        return torch.stack([part(x, n) * -n for n in range(24)])

    x = torch.randn(32, 4096).to(dtype).requires_grad_()
    got, want = (torch.autograd.grad(route(x).sum(), x)[0] for route in (weft(function), function))
    assert torch.equal(got, want) and torch.equal(got.signbit(), want.signbit())
    assert sum(step.bytes for step in torch_weft.explain(function, x, html=tmp_path / "page").steps) < 6 * x.nbytes
