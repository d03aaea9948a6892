import copy

import pytest
import torch
from torch import nn

import torch_weft
from support import conv_block, weft
from torch_weft._compile import importer
from torch_weft._inspection import rounding, single_ops

aten = torch.ops.aten


def miscompile(monkeypatch, op, instead):
    """Makes the engine run another op in its place."""
    engine_name = importer.engine_name
    monkeypatch.setattr(importer, "engine_name", lambda target: instead if target is op else engine_name(target))


def layer(x, weight):
    hidden = torch.tanh(x @ weight)
    return hidden.exp().sum(1)


def operands():
    return torch.randn(3, 4), torch.randn(4, 5, requires_grad=True)


def test_a_model_in_training_agrees_and_is_left_as_it_was():
    # A bias before a batch norm has a gradient of nothing but rounding errors.
    model = nn.Sequential(
        nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), conv_block(32), nn.MaxPool2d(2)
    )
    state, x = copy.deepcopy(model.state_dict()), torch.randn(4, 32, 16, 16)
    comparison = torch_weft.check(model, x)
    assert comparison and comparison.checked >= 12 and not comparison.unchecked
    assert {"output", "the gradient of 0.bias", "the new value of 1.running_mean"} <= comparison.errors.keys()
    assert 0 < comparison.errors["output"] < 1e-4
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_saved_tensors_in_the_planners_layouts_raise_no_alarm():
    assert torch_weft.check(nn.TransformerEncoderLayer(16, 2, 16, 0, batch_first=True), torch.randn(3, 5, 16))


def test_on_the_device(device, monkeypatch):
    comparison = torch_weft.check(conv_block().to(device), torch.randn(2, 8, 5, 5, device=device))
    assert comparison and not comparison.unchecked and "the gradient of 0.weight" in comparison.errors
    miscompile(monkeypatch, aten.tanh.default, "erf")
    assert torch_weft.check(layer, *(operand.to(device) for operand in operands())).difference.op == "tanh"


def test_a_wrong_eager_op_of_the_device_is_named(device):
    @torch.library.custom_op("weft_check::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * (3 if x.is_weft else 2)

    uncompiled = torch.compiler.disable(lambda x: twice(x))
    found = torch_weft.check(lambda x: uncompiled(x), torch.ones(3, device=device)).difference
    assert (found.op, found.error, found.source.file) == ("weft_check.twice", 1, __file__)

    def with_hook(x):
        y = x.sin()
        y.grad_fn.register_hook(lambda gradients, _: (twice(gradients[0]),))
        return y

    uncompiled = torch.compiler.disable(with_hook)
    found = torch_weft.check(lambda x: uncompiled(x), torch.ones(3, device=device, requires_grad=True)).difference
    assert (found.op, found.is_backward, found.source.code) == ("weft_check.twice", True, "y = x.sin()")


def test_a_whole_training_step_with_a_constant():
    model = nn.Linear(4, 2)
    optimizer, weight = torch.optim.SGD(model.parameters(), 0.1), model.weight.clone()

    def step(x):
        loss = (model(x) * torch.tensor([1.0, 2.0])).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    comparison = torch_weft.check(step, torch.randn(3, 4))
    assert comparison and {"the gradient of weight", "the new value of weight"} <= comparison.errors.keys()
    assert torch.equal(model.weight, weight) and model.weight.grad is None


def test_a_value_on_the_other_side_of_a_relus_zero_raises_no_alarm():
    x, weight = operands()
    weight.data[:, 0] = 0
    comparison = torch_weft.check(lambda x: (x @ weight + (1e-8 if torch.compiler.is_compiling() else 0)).relu(), x)
    assert comparison and max(comparison.errors.values()) > 0.01


def test_random_ops_and_ties_raise_no_alarm():
    def model(x, weight):
        y = nn.functional.dropout(x @ weight, 0.5) + torch.rand(5)
        return y.softmax(1), y.round().topk(3).indices

    inputs, state = operands(), torch.get_rng_state()
    comparison = torch_weft.check(model, *inputs)
    assert comparison and "rand" in comparison.unchecked and "native_dropout" not in comparison.unchecked
    assert comparison.errors["output[0]"] < 1e-5 and torch.equal(torch.get_rng_state(), state)


def test_a_random_model_is_compared_as_a_whole(device):
    model = nn.TransformerEncoderLayer(8, 2, 8, 0.3, batch_first=True)
    for place in ("cpu", device):
        x = torch.randn(2, 5, 8).to(place)
        assert torch_weft.check(model.to(place), x).errors["output"] < 1e-4
        assert not torch_weft.check(lambda x: torch.rand_like(x) * (2 if torch.compiler.is_compiling() else 1), x)


def test_half_precision_and_fallbacks_raise_no_alarm():
    def model(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            y = layer(x, weight)
        return torch.linalg.eigvals(y.float().sum().view(1, 1)).real

    assert torch_weft.check(model, *operands())


@pytest.mark.parametrize(
    ("op", "instead", "is_backward"),
    [(aten.tanh.default, "erf", False), (aten.tanh_backward.default, "sigmoid_backward", True)],
)
def test_the_first_wrong_op_is_named(monkeypatch, capsys, op, instead, is_backward):
    miscompile(monkeypatch, op, instead)
    comparison = torch_weft.check(layer, *operands())
    found = comparison.difference
    assert not comparison and (found.op, found.is_backward) == (op.overloadpacket.__name__, is_backward)
    assert (found.source.file, found.source.code) == (__file__, "hidden = torch.tanh(x @ weight)")
    assert found.operands[0] == found.result == "float32[3, 5]" and found.error > 100 * found.allowed
    assert f"differs is {found.op}" in capsys.readouterr().out


def test_a_fault_of_the_fused_plan_alone_is_found():
    run, inputs = weft(lambda x: (nn.functional.dropout(x, 0.5).tanh() * 3).sum(1)), [torch.randn(3, 4)]
    with pytest.MonkeyPatch.context() as patch:
        miscompile(patch, aten.tanh.default, "erf")
        run(*inputs)
    found = torch_weft.check(run, *inputs).difference
    assert found.op == "sum" and "the fault is in this plan" in found.details


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_an_error_as_large_as_the_result_is_not_put_down_to_rounding(needs_gradient):
    def model(x, mask):
        seen = mask @ torch.ones(4, 4) + (1e-9 if torch.compiler.is_compiling() else 0)
        y = torch.where(seen == 0, 0, x)
        return y - y.detach() if needs_gradient else y

    mask = torch.ones(6, 4)
    mask[1:] = 0
    found = torch_weft.check(model, torch.randn(6, 4, requires_grad=needs_gradient), mask).difference
    assert found.op == "" and found.is_backward == needs_gradient and found.error > 1


@pytest.mark.parametrize("other", [0, 1])
def test_an_element_is_judged_by_its_own_terms(other):
    x, weight = torch.full((1, 2, 8, 8), float(other)), torch.rand(2, 2, 3, 3)
    x[..., :2] = 1e9
    for op, args in (
        (aten.convolution.default, (x, weight, None, [1], [1], [1], False, [0], 1)),
        (aten.neg.default, (x,)),
    ):
        got = op(*args)
        assert single_ops.Findings().judge(op, args, {}, [got]) is None
        got[0, 1, 4, 6] += 0.5
        assert "at [0, 1, 4, 6]" in single_ops.Findings().judge(op, args, {}, [got]).details


def test_a_cache_that_is_passed_in_is_left_as_it_was():
    class Cache:
        def __init__(self):
            self.rows = [torch.ones(1, 3)]

    def model(x, cache):
        cache.rows.append(x * 2)
        return torch.cat(cache.rows).sum(0)

    cache = Cache()
    assert torch_weft.check(model, torch.randn(1, 3), cache=cache) and len(cache.rows) == 1


def test_an_optimizers_first_step_leaves_no_state():
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()

    assert torch_weft.check(step, torch.randn(3, 4)) and not optimizer.state


def test_a_model_that_does_other_work_when_compiled_differs():
    found = torch_weft.check(
        lambda x: {"y": x * (1.001 if torch.compiler.is_compiling() else 1)}, torch.ones(3)
    ).difference
    assert found.op == "" and "output['y']" in found.details and found.error == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize(
    ("dtype", "small", "large"),
    [(torch.float64, 1e-14, 1e-11), (torch.float32, 1e-5, 1e-3), (torch.bfloat16, 1e-2, 0.3)],
)
def test_the_tolerance_follows_the_dtype(dtype, small, large):
    a, b = torch.randn(8, 64).to(dtype), torch.randn(64, 8).to(dtype)
    for error, is_wrong in ((small, False), (large, True)):
        product = a @ b
        product[2, 3] += error * product.abs().max()
        found = single_ops.Findings().judge(aten.mm.default, (a, b), {}, [product])
        assert ("at [2, 3]" in found.details) if is_wrong else found is None


@pytest.mark.parametrize(
    ("got", "want", "is_wrong"),
    [
        (torch.nan, torch.nan, False),
        (torch.inf, torch.inf, False),
        (torch.nan, 1.0, True),
        (1.0, torch.inf, True),
        (-torch.inf, torch.inf, True),
        (2**62 + 1, 2**62, True),
        (1, 1.0, True),
    ],
)
def test_special_values(got, want, is_wrong):
    assert bool(rounding.mismatch(torch.tensor(got), [torch.tensor(want)], 1e-4)) == is_wrong
