"""Writes on the device to a tensor that shares memory with an operand, or with itself. The CPU is the oracle."""

import pytest
import torch
import torch.nn.functional as F

from support.devices import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")


def indices(like, *values):
    return torch.tensor(values, device=like.device)


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: torch.cat([a, b], out=a),
        lambda a, b: torch.cat([b, a], out=a),
        lambda a, b: torch.stack([a, a], out=a),
        lambda a, b: torch.vstack([a, b], out=a),
        lambda a, b: torch.add(a, b, out=a),
        lambda a, b: torch.ops.aten.block_diag.out([a, b], out=a),
        lambda a, b: torch.ops.aten.repeat.out(a, [2, 1], out=a),
    ],
)
def test_an_operand_is_not_resized_to_take_the_result(device, call):
    a = torch.ones(1, 3, device=device)
    with pytest.raises(RuntimeError):
        call(a, torch.zeros(2, 3, device=device))
    assert a.tolist() == [[1, 1, 1]]


REFUSED = {
    "index_add_ index": lambda x, at: at.index_add_(0, at, at * 2),
    "index_add_ source": lambda x, at: x.index_add_(0, at, x),
    "index_copy_": lambda x, at: x.index_copy_(0, at, x),
    "index_fill_": lambda x, at: at.index_fill_(0, at, 1),
    "index_reduce_": lambda x, at: x.index_reduce_(0, at, x, "amax"),
    "index_put_ index": lambda x, at: at.index_put_((at,), at * 2),
    "index_put_ values": lambda x, at: x.index_put_((at,), x),
    "put_": lambda x, at: x.put_(at, x),
    "scatter_": lambda x, at: at.scatter_(0, at, 1),
    "scatter_add_": lambda x, at: x.scatter_add_(0, at, x),
    "scatter_reduce_": lambda x, at: x.scatter_reduce_(0, at, x, "sum"),
    "gather": lambda x, at: torch.gather(x, 0, at, out=x),
    "index_select": lambda x, at: torch.index_select(x, 0, at, out=x),
    "take": lambda x, at: torch.take(x, at, out=x),
    "cat": lambda x, at: torch.cat([x], out=x),
    "masked_select": lambda x, at: torch.masked_select(x, x > 0, out=x),
    "nonzero": lambda x, at: torch.nonzero(at, out=at),
    "aminmax": lambda x, at: torch.aminmax(x[None], dim=0, out=(x * 0,) * 2),
}


@pytest.mark.parametrize("call", REFUSED.values(), ids=REFUSED)
def test_an_overlap_that_the_cpu_refuses(device, call):
    for where in ("cpu", device):
        x = torch.tensor([1.0, 2, 3], device=where)
        with pytest.raises((RuntimeError, ValueError)):
            call(x, indices(x, 2, 0, 1))
        assert x.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "write",
    [
        lambda x, mask: mask.__setitem__(mask, False),
        lambda x, mask: x.__setitem__(mask, x[0]),
        lambda x, mask: x.masked_fill_(mask, x[0]),
        lambda x, mask: x.index_fill_(0, indices(x, 2), x[0]),
        lambda x, mask: torch.index_add(x, 0, indices(x, 1), x[:1] + 1, out=x),
    ],
)
def test_an_overlap_that_the_cpu_allows(device, write):
    def written(where):
        x = torch.tensor([1.0, 2, 3], device=where)
        write(x, mask := x > 1)
        return x, mask

    assert_same(written(device), written("cpu"))


def one_chosen(x):
    return torch.arange(x.numel(), device=x.device).view(x.shape) == 4


WRITES = {
    "masked_fill_": lambda x: x.masked_fill_(one_chosen(x), -1),
    "masked_fill_ tensor": lambda x: x.masked_fill_(one_chosen(x)[1], torch.tensor(-1.0)),
    "mask": lambda x: x.__setitem__(one_chosen(x), -1),
    "index_fill_ rows": lambda x: x.index_fill_(0, indices(x, 1), -1),
    "index_fill_ columns": lambda x: x.index_fill_(-1, indices(x, -1), -1),
    "index_fill_ nothing": lambda x: x.index_fill_(0, indices(x, 1)[:0], -1),
    "index_put_": lambda x: x.__setitem__((slice(1, 3), indices(x, 2)), -1),
    "accumulate": lambda x: x.index_put_((indices(x, 0, 1, 1),), x.new_tensor([10, 20, 30]), accumulate=True),
    "tril_": lambda x: x.tril_(1),
    "triu_": lambda x: x.triu_(-2),
    "threshold_": lambda x: F.threshold_(x, 2.5, 9),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("strides", [(0, 1), (2, 0), (1, 1)], ids=["same rows", "same columns", "windows"])
def test_writing_a_tensor_whose_elements_share_memory(device, write, strides):
    def written(where):
        memory = torch.arange(9.0, device=where)
        write(memory.as_strided((4, 3), strides, 1))
        return memory

    assert_same(written(device), written("cpu"))
