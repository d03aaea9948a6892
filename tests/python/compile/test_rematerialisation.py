"""The engine's one rule for what is saved, on graphs written by hand and on AOTAutograd's."""

import pytest
import torch

from torch_weft._native import Activation, Holder, choose_saved


def tensor(reads=(), cost=None, elements=1000, width=4, holder=Holder.NOBODY, is_view=False):
    return Activation(list(reads), cost, elements, elements * width, holder, is_view)


SMALL = {"elements": 10}


@pytest.mark.parametrize(
    ("graph", "needed", "saved"),
    [
        pytest.param([tensor(), tensor([0], 1)], [0, 1], {0}, id="a chain from a saved tensor"),
        pytest.param([tensor(), tensor([0], 65)], [0, 1], {0, 1}, id="a dear chain"),
        pytest.param([tensor(), tensor([0], 40), tensor([1], 40)], [0, 2], {0, 2}, id="costs add up"),
        pytest.param([tensor(), tensor(), tensor([0, 1], 1)], [0, 2], {0, 2}, id="two large starts"),
        pytest.param([tensor(), tensor(**SMALL), tensor([0, 1], 1)], [0, 2], {0, 1}, id="a small second start"),
        pytest.param([tensor(), tensor([0], 1)], [1], {1}, id="a start of the same size"),
        pytest.param([tensor(width=2), tensor([0], 1)], [1], {0}, id="a narrower start"),
        pytest.param([tensor(), tensor([0], 1, width=1)], [1], {1}, id="a wider start"),
        pytest.param([tensor(), tensor([0], 1), tensor([0], 1)], [1, 2], {0}, id="a shared start"),
        pytest.param([tensor(), tensor([0], 0, is_view=True)], [1], {0}, id="a view"),
        pytest.param(
            [tensor(), tensor(), tensor([0, 1], 1), tensor([2], 0, 3000, is_view=True), tensor([3], 0, 3000)],
            [4],
            {2},
            id="a repetition",
        ),
        pytest.param([tensor(width=2, holder=Holder.INPUT), tensor([0], 1)], [1], {1}, id="a large input"),
        pytest.param([tensor(holder=Holder.INPUT, **SMALL), tensor([0], 1)], [1], {0}, id="a small input"),
        pytest.param([tensor(holder=Holder.OUTPUT, **SMALL), tensor([0], 1)], [1], {1}, id="a small output"),
    ],
)
def test_the_rule(graph, needed, saved):
    assert choose_saved(graph.__getitem__, needed) == saved


@pytest.mark.parametrize(("activation", "count"), [(torch.nn.functional.gelu, 1), (torch.lgamma, 2)])
def test_a_compiled_graph_saves_by_the_engines_costs(activation, count):
    x, first, second = (torch.rand(sizes, requires_grad=True) for sizes in ((32, 8), (8, 16), (16, 4)))
    saved = []
    compiled = torch.compile(lambda x: activation(x @ first) @ second, backend="weft")
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        y = compiled(x)
    assert saved.count(32 * 16) == count
    want = torch.autograd.grad((activation(x @ first) @ second).sum(), (x, first, second))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), (x, first, second)), want)
