"""Sizes that depend on data, inside one graph and in an exported model."""

import pytest
import torch
from torchvision.ops import nms

import torch_weft
from support import assert_close, check, weft
from support.exported import Lambda, assert_same, cpp, export  # noqa: F401

FUNCTIONS = {
    "nonzero": lambda x: (x > 0).nonzero().sum(1),
    "mask": lambda x: x[x > 0].sin(),
    "rows": lambda x: (x[x[:, 0] > 0] @ x.T[:, :2]).sum(0),
    "masked_select": lambda x: x.masked_select(x[0] > 0).exp(),
    "two_masks": lambda x: torch.cat([x[x > 0], x[x < -1].exp()]),
    "unique": lambda x: x.detach().round().unique(return_inverse=True, return_counts=True),
    "repeats": lambda x: x.repeat_interleave((x[:, 0] > 0) * 2, 0),
}


def inputs():
    """Any count may be 0 or 1, or all there is."""
    one = -torch.ones(5, 3)
    one[2, 0] = 1
    return [torch.randn(5, 3), torch.randn(5, 3), -torch.rand(5, 3), torch.rand(5, 3), one]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_graph_serves_every_count(name):
    compiled = weft(FUNCTIONS[name])
    for x in inputs():
        check(FUNCTIONS[name], x.requires_grad_(), compiled=compiled)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_exported_model_serves_every_count(export, name):  # noqa: F811
    def outputs(_, x):
        results = FUNCTIONS[name](x)
        return {f"y{i}": y for i, y in enumerate(results if isinstance(results, tuple) else (results, x + 1))}

    program = export(Lambda(outputs), torch.randn(5, 3), training=False)
    loaded = torch_weft.load(program.folder / "model.safetensors")
    for x in [*inputs(), torch.randn(9, 3)]:
        assert_same(program.run(x=x), outputs(None, x))
        assert_close(loaded(x), outputs(None, x))


def test_an_exported_model_may_keep_one_box(export):  # noqa: F811
    def kept(_, x):
        return {"kept": nms(x[:, :4], x[:, 4], 0.5), "x": x + 1}

    apart = torch.arange(5.0)[:, None] * 2 + torch.tensor([0, 0, 1, 1, 0])
    program = export(Lambda(kept), apart, training=False)
    for x in (apart, apart[:1] + torch.rand(7, 5) / 20):
        assert_same(program.run(x=x), kept(None, x))
