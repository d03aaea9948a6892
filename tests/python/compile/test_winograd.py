"""With default settings, each output of a 3x3 convolution is as accurate as its own terms allow."""

import pytest
import torch
import torch.nn.functional as F

import torch_weft
from support import weft

IMAGE, FILTER = (2, 32, 20, 20), (32, 32, 3, 3)


def conv(x, weight):
    return F.conv2d(x, weight, padding=1)


def three_directions(route, x, weight, dy):
    x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
    y = route(x, weight)
    return y.detach(), *torch.autograd.grad(y, (x, weight), dy)


def assert_bounded(got, want, terms, share, what):
    """The share is of the sum of an output's |terms|. A result in half precision is also rounded once."""
    finite = want.isfinite()
    assert torch.equal(got.isfinite(), finite), what
    info = torch.finfo(got.dtype)
    rounding = 0 if share == 0 or got.dtype == torch.float32 else info.eps * (want.abs() + info.tiny * (terms > 0))
    assert ((got.double() - want).abs() <= share * terms + rounding)[finite].all(), what


def with_hole(image, value):
    image[..., 5:14, 6:15] = value
    return image


def one_hot(shape):
    tensor = torch.zeros(shape)
    tensor[0, 3, 9, 9] = 1
    return tensor


def operands():
    """Yields a name, x, the weight and dy."""
    randn, rand = torch.randn, torch.rand
    columns = torch.arange(IMAGE[3])
    ramp = (0.8 * columns - 8).exp()
    yield "hole", with_hole(rand(IMAGE), 0), rand(FILTER), with_hole(rand(IMAGE), 0)
    yield "ramp", rand(IMAGE) * ramp, rand(FILTER) / 64, randn(IMAGE) / ramp / 64
    yield "masked kernel", randn(IMAGE), randn(FILTER) * torch.ones(3, 3).tril(), one_hot(IMAGE)
    yield "pruned", randn(IMAGE).relu(), randn(FILTER) * (rand(FILTER) < 0.02), randn(IMAGE).relu()
    yield "sparse", randn(IMAGE) * (rand(IMAGE) < 0.01), randn(FILTER), randn(IMAGE) * (rand(IMAGE) < 0.01)
    yield "disjoint", rand(IMAGE) * (columns % 4 == 0), randn(FILTER), rand(IMAGE) * (columns % 4 == 2)
    for no_data in (1e9, torch.inf, torch.nan):
        yield f"no data as {no_data}", with_hole(randn(IMAGE), no_data), randn(FILTER), randn(IMAGE)
    yield "tiny", randn(IMAGE) * 1e-30, randn(FILTER) * 1e20, randn(IMAGE)


def exact_and_terms(tensors):
    wide = [tensor.double() for tensor in tensors]
    return three_directions(conv, *wide), three_directions(conv, *[tensor.abs() for tensor in wide])


def test_these_shapes_take_winograd():
    assert "winograd" in str(torch_weft.explain(conv, torch.randn(IMAGE), torch.randn(FILTER)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_errors_are_bounded_by_each_outputs_terms(dtype):
    compiled = weft(conv)
    for name, *tensors in operands():
        tensors = [tensor.to(dtype) for tensor in tensors]
        for results in zip(three_directions(compiled, *tensors), *exact_and_terms(tensors), strict=True):
            assert_bounded(*results, 3e-5, name)


def test_small_integers_stay_exact():
    compiled = weft(conv)
    for draw in (lambda shape: torch.randn(shape).sign(), lambda shape: torch.randint(-40, 41, shape) / 2):
        tensors = draw(IMAGE), draw(FILTER), draw(IMAGE)
        for results in zip(three_directions(compiled, *tensors), *exact_and_terms(tensors), strict=True):
            assert_bounded(*results, 0, "integers")


def test_frozen_weights_are_held_to_the_same_bound():
    layer = torch.nn.Conv2d(32, 32, 3, padding=1, bias=False)
    frozen = weft(layer, options={"freeze": True})
    for name, x, weight, dy in operands():
        with torch.no_grad():
            layer.weight.copy_(weight)
            got = frozen(x)
        exact, terms = exact_and_terms((x, weight, dy))
        assert_bounded(got, exact[0], terms[0], 3e-5, name)


def test_an_infinite_weight_makes_no_nan_at_the_edges_of_the_input_gradient():
    x, weight, dy = torch.rand(IMAGE), torch.rand(FILTER), torch.rand(IMAGE) + 1
    weight[1, 2, 0, 0] = torch.inf
    got, want = (three_directions(route, x, weight, dy)[1] for route in (weft(conv), conv))
    torch.testing.assert_close(got, want)
