import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import assert_close, conv_block, weft
from support.optimized import Lambda, twin

MODELS = {
    "perceptron": (lambda: nn.Sequential(nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, 2), nn.Softplus()), (5, 3)),
    "batch_norm": (lambda: nn.Sequential(conv_block(4), nn.SiLU(), nn.AvgPool2d(2)), (3, 4, 6, 6)),
    "critic": (lambda: nn.Sequential(nn.Conv2d(2, 6, 4, 2, 1), nn.InstanceNorm2d(6), nn.LeakyReLU(0.2)), (2, 2, 8, 8)),
    "dropout": (lambda: nn.Sequential(nn.Linear(3, 40), nn.Dropout(0.4), nn.GELU(), nn.Linear(40, 1)), (5, 3)),
    "layer_norm": (lambda: nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Softmax(-1)), (2, 4, 6)),
    "gru": (lambda: nn.Sequential(nn.GRU(3, 4), Lambda(lambda pair: pair[0])), (4, 2, 3)),
}


def penalised(model, x, orders):
    torch.manual_seed(1)
    y = model(x * 2).sin()
    for _ in range(orders):
        y = y.sum() + torch.autograd.grad(y.sum(), x, create_graph=True)[0].sin()
    return y, torch.autograd.grad(y.mean(), [x, *model.parameters()], materialize_grads=True), list(model.buffers())


@pytest.mark.parametrize("name", MODELS)
def test_a_gradient_penalty(name):
    make, sizes = MODELS[name]
    model = make().double()
    ours = twin(model)
    for _ in range(2):
        x = torch.randn(sizes, dtype=torch.float64, requires_grad=True)
        assert_close(penalised(ours, x, 1), penalised(model, x, 1))


def test_a_third_derivative():
    model, x = MODELS["perceptron"][0](), torch.randn(5, 3, requires_grad=True)
    assert_close(penalised(twin(model), x, 2), penalised(model, x, 2))


def test_a_second_derivative_under_autocast():
    model, x = MODELS["perceptron"][0](), torch.randn(5, 3, requires_grad=True)

    def run(layers):
        cast = torch.autocast("cpu")(lambda x: layers(x).float())
        cast.parameters, cast.buffers = layers.parameters, layers.buffers
        return penalised(cast, x, 1)

    torch.testing.assert_close(run(twin(model)), run(model), rtol=3e-2, atol=3e-2)


def test_a_weight_that_changed_since_the_forward_pass_is_an_error():
    model, x = MODELS["perceptron"][0](), torch.randn(5, 3, requires_grad=True)
    y = weft(model)(x)
    model[0].bias.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_a_backward_pass_under_vmap():
    model, x = nn.Sequential(conv_block(2), nn.Flatten()).eval(), torch.randn(1, 2, 3, 3, requires_grad=True)
    tangents = torch.randn(7, 1, 18)

    def both_ways(layers):
        y, leaves = F.softmax(layers(x), 1), [x, *layers.parameters()]
        mapped = torch.vmap(lambda tangent: torch.autograd.grad(y, leaves, tangent, retain_graph=True))(tangents)
        return mapped, torch.autograd.grad(y, leaves, tangents, is_grads_batched=True)

    assert_close(both_ways(weft(copy.deepcopy(model))), both_ways(model))
