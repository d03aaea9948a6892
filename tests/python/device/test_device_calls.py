"""How the device's shim reads a call: its numbers, its targets, and the tensors that the engine cannot take."""

import pytest
import torch

from support.devices import assert_same, strides_of


@pytest.mark.parametrize(
    ("call", "good", "bad"),
    [
        (lambda x, value: x.to(torch.int8).fill_(value), 127, 128),
        (lambda x, value: x.half().fill_(value), 60000.0, 70000.0),
        (lambda x, value: x.long().pow(value), 11, -11),
        (lambda x, value: x.bernoulli_(value), 0.9, 1.1),
        (lambda x, value: x.normal_(0, value), 2.0, -2.0),
        (lambda x, value: x.uniform_(0.4, value), 0.6, 0.2),
    ],
)
def test_a_bad_number_is_refused_after_a_good_one(device, call, good, bad):
    x = torch.ones(3, device=device)
    call(x, good)
    with pytest.raises(RuntimeError, match="expected"):
        call(x, bad)


def test_an_expanded_tensor_may_be_filled_but_not_added_to(device):
    x = torch.zeros(3, device=device)
    x.expand(2, 3).fill_(2)
    with pytest.raises(RuntimeError, match="single memory location"):
        x.expand(2, 3).add_(1)
    assert x.tolist() == [2, 2, 2]


@pytest.mark.parametrize("op", [torch.complex, torch.polar])
def test_a_complex_number_is_made_in_its_parts_precision_only(device, op):
    x = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match="complex128 to write to, expected complex64"):
        op(x, x, out=torch.empty(3, dtype=torch.complex128, device=device))


def test_an_empty_out_is_not_taken_for_an_empty_operand(device):
    empty, out = torch.empty(0, device=device), torch.empty(0, device=device)
    assert torch.cat([empty, torch.ones(2, device=device)], out=out).tolist() == [1, 1]


@pytest.mark.parametrize("use", [torch.neg, torch.Tensor.cpu, torch.Tensor.zero_, lambda x: x[5].item()])
def test_a_tensor_whose_storage_was_freed_is_refused(device, use):
    x = torch.ones(8, device=device)
    x.untyped_storage().resize_(4)
    with pytest.raises(RuntimeError, match="storage"):
        use(x)


def test_tied_weights_stay_tied(device):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = weight = model[0].weight
    model.to(device)
    assert model[0].weight is model[1].weight is weight and weight.is_weft


@pytest.mark.parametrize(("name", "settings"), [("Adam", {"amsgrad": True}), ("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_fused_optimizers(device, name, settings):
    def train(where):
        weights = [torch.nn.Parameter(start.to(where, copy=True)) for start in starts]
        optimizer = getattr(torch.optim, name)(weights, lr=0.1, fused=True, **settings)
        for _ in range(3):
            optimizer.zero_grad()
            sum((weight - 3).square().sum() for weight in weights).backward()
            optimizer.step()
        return weights

    starts = [torch.randn(4, 3), torch.randn(5)]
    assert_same(train(device), train("cpu"), 1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("allow_fallbacks")
def test_sparse_tensors_fall_back(device):
    def results(where):
        x, table = dense.to(where), torch.nn.Parameter(dense.to(where, copy=True))
        torch.nn.functional.embedding(torch.tensor([2, 0, 2], device=where), table, sparse=True).sum().backward()
        torch.optim.SparseAdam([table], 0.1).step()
        return [
            table,
            x.to_sparse().mul_(2).to_dense(),
            x.to_sparse_csr() @ x.t(),
            dense.to_sparse().to(where).values(),
        ]

    dense = torch.randn(3, 4).relu()
    assert_same(results(device), results("cpu"), 1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no tracer")
def test_a_traced_convolution_is_not_a_constant(device):
    layer, (first, second) = torch.nn.Conv1d(3, 2, 2).to(device), torch.randn(2, 1, 3, 4).to(device)
    with torch.no_grad():
        assert torch.equal(torch.jit.trace(layer, first)(second), layer(second))


@pytest.mark.usefixtures("allow_fallbacks")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("function", [torch.det, torch.logdet, lambda x: torch.linalg.solve(x, x[0].sin())])
def test_factorising_a_matrix_with_gaps_has_the_right_gradient(device, function):
    def gradient(whole):
        x = whole[:, ::2].requires_grad_()
        return torch.autograd.grad(function(x).square().sum(), x)[0]

    whole = torch.rand(4, 8) + 4 * torch.eye(4).repeat_interleave(2, 1)
    torch.testing.assert_close(gradient(whole.to(device)).cpu(), gradient(whole))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("allow_fallbacks")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, :1].ldexp(x[:1]),
        lambda x: x[:, :1].ldexp(x[:1].int()),
        lambda x: x.roll((1, 4), (0, 2)),
        lambda x: torch.linalg.lstsq(x, x * 2, driver="gels").solution,
    ],
    ids=["ldexp", "ldexp by integers", "a whole turn", "lstsq"],
)
def test_strides_that_come_from_how_the_cpu_computes(device, function):
    x = torch.randn(2, 4, 3, 5).permute(0, 3, 1, 2)
    assert strides_of(function(x.to(device))) == strides_of(function(x))
