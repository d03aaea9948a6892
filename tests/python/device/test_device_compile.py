"""torch.compile on weft tensors."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import torch_weft
from support import TANGENTS, assert_close, channels_last, conv_block, moved, weft
from support.devices import assert_same, strides_of


def runs(work):
    """How many plans it runs."""
    before = torch_weft.stats()
    work()
    return sum(torch_weft.stats()[name] - before[name] for name in ("plans_built", "plan_hits"))


def check_against_eager(function, *inputs, **settings):
    """Compares outputs, their devices and strides, the inputs afterwards and all gradients."""

    def run(route):
        copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
        outputs = tree_leaves(route(*copies))
        ends, leaves = ([x for x in group if x.requires_grad] for group in (outputs, copies))
        gradients = torch.autograd.grad(ends, leaves, [y.detach().cos() for y in ends]) if ends else ()
        tensors = [*outputs, *copies, *gradients]
        return [x.cpu() for x in tensors], [x.device for x in tensors], list(map(strides_of, outputs))

    got, want = run(weft(function, **settings)), run(function)
    assert_close(got[0], want[0])
    assert got[1:] == want[1:]


def test_a_training_step_is_two_plans_with_no_copies(device):
    eager = torch.nn.Sequential(conv_block(), torch.nn.MaxPool2d(2), conv_block())
    model = copy.deepcopy(eager).to(device)
    compiled, x = weft(model), torch.randn(2, 8, 6, 6)
    for layout in ("contiguous", "channels_last", "expanded"):
        there, tangent = x.to(device), TANGENTS[layout]((2, 8, 3, 3))
        tangent_there = tangent.to(device)
        model.zero_grad()
        eager.zero_grad()
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t.device) or t, lambda t: t):
            y = compiled(there)
        assert runs(lambda y=y, tangent=tangent_there: y.backward(tangent)) == 1
        want = eager(x)
        want.backward(tangent)
        assert set(saved) == {device}
        assert_same([y, *model.buffers()], [want, *eager.buffers()], 1e-4)
        assert_same([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()], 1e-4)
    assert runs(lambda: compiled(there)) == 1
    assert torch_weft.stats()["layout_copies"] == 0


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_transformer_layer(device, dynamic):
    eager = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model, x = copy.deepcopy(eager).to(device), torch.randn(3, 5, 16)
    y, want, there = weft(model, dynamic=dynamic)(x.to(device)), eager(x), torch.randn(3, 5, 16).to(device)
    assert runs(lambda: y.backward(there)) == 1
    want.backward(there.cpu())
    assert_same([y, *(p.grad for p in model.parameters())], [want, *(p.grad for p in eager.parameters())], 1e-4)


@pytest.mark.parametrize("dynamic", [False, True])
def test_tracing_sees_the_strides_of_eager(device, dynamic):
    def function(x, w):
        y = F.max_pool2d(F.conv2d(x, w).relu(), 2)
        return y, y.permute(0, 2, 3, 1).view(-1) * 2

    x, w = channels_last(torch.randn(2, 4, 7, 7)), torch.randn(6, 4, 2, 2)
    check_against_eager(function, x.to(device).requires_grad_(), w.to(device).requires_grad_(), dynamic=dynamic)


def test_gradients_through_a_batch_norm_in_eval_mode(device):
    model = conv_block().eval().requires_grad_(False).to(device)
    check_against_eager(model, torch.randn(2, 8, 5, 5).to(device).requires_grad_())


def test_frozen_weights(device):
    eager, x = conv_block().eval().requires_grad_(False), torch.randn(2, 8, 5, 5)
    model = copy.deepcopy(eager).to(device)
    compiled = weft(model, options={"freeze": True})
    for _ in range(2):
        assert_same(compiled(x.to(device)), eager(x), 1e-4)
        for net in (model, eager):
            net[0].weight.mul_(2)


def test_scalars_on_the_cpu_do_not_split_the_devices_graph(device):
    def function(x, step):
        for power in (1, 2, 3):
            x = (x * (1 - 0.9 ** (step * power))).tanh()
        return x

    inputs = torch.randn(5).to(device), torch.tensor(2.0)
    check_against_eager(function, inputs[0].clone().requires_grad_(), inputs[1].clone().requires_grad_())
    compiled = weft(function)
    compiled(*inputs)
    assert runs(lambda: compiled(*inputs)) == 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_moves_between_devices(device, dynamic):
    def function(x, y):
        up = (x.t() * 2).to(device) + y + torch.arange(y.shape[1] + 1).to(device)[1:]
        down = up[1:].sin().to("cpu", torch.float64).exp()
        return down, down.to(y) * y[1:], y[torch.tensor([2, 0])] + torch.tensor([1.0], device=device)

    x, y = torch.randn(4, 3, requires_grad=True), torch.randn(3, 4).to(device).requires_grad_()
    check_against_eager(function, x, y, dynamic=dynamic)


def test_writes_on_both_sides(device):
    def function(x, y):
        old = x.to(device) - y
        x.copy_(y * 2)
        y[1:].add_(x[:-1].to(device))
        return old, y[0]

    check_against_eager(function, torch.randn(3, 4), torch.randn(3, 4).to(device))


def test_dropout_follows_the_devices_generator(device):
    compiled, x = weft(lambda x: F.dropout(x, 0.5)), torch.ones(1000, device=device)
    compiled(x)
    state, on_the_cpu = torch.weft.get_rng_state(), torch.get_rng_state()
    first, second = compiled(x), compiled(x)
    torch.weft.set_rng_state(state)
    assert torch.equal(compiled(x), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), on_the_cpu)


@pytest.mark.filterwarnings("ignore:Weft cannot run")
def test_a_fallback_is_counted_once(device, allow_fallbacks):
    def function(x):
        return torch.linalg.ldl_factor_ex(x.t() @ x + 1)[0] * 2

    compiled, x = weft(function), torch.rand(3, 4).to(device)
    check_against_eager(function, x)
    compiled(x)
    assert moved("fallbacks", lambda: compiled(x)) == 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_module_may_be_used_in_compiled_code(device):
    def function(x):
        y = x.weft() + 1
        torch.weft.synchronize()
        return y * 2 if y.is_weft else y

    assert_same(weft(function, fullgraph=False)(torch.ones(2)), torch.full((2,), 4.0))


def test_a_gradient_from_a_plan_is_an_ordinary_tensor(device):
    layer = torch.nn.Linear(4, 3).to(device)
    compiled = weft(layer)
    for _ in range(2):
        compiled(torch.ones(2, 4, device=device)).sum().backward()
    assert_same(copy.deepcopy(layer.weight.grad), torch.full((3, 4), 4.0))


def test_the_default_back_end_hands_the_devices_graphs_to_weft(device):
    x = torch.randn(4, 3)
    compiled = torch.compile(lambda x: (x @ x.T).sin() + 1)
    torch.testing.assert_close(compiled(x.to(device)).cpu(), (x @ x.T).sin() + 1)
