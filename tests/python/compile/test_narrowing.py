"""Only the slice of a value that is read gets computed."""

import pytest
import torch
from torch import nn

import torch_weft
from support import assert_close, weft


# Attention's projection has its rows as [token][batch], where two tokens have no single step.
@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize(("token", "share"), [(0, 0.3), (-1, 0.3), (slice(3, None, 32), 0.55)])
def test_a_classifier_computes_its_last_layer_for_its_own_tokens(token, share, tmp_path):
    layer, x = nn.TransformerEncoderLayer(32, 4, 128, 0.0, batch_first=True), torch.randn(3, 64, 32)

    def flops(function):
        assert_close(weft(function)(x), function(x))
        return sum(step.flops for step in torch_weft.explain(function, x, html=tmp_path / "page").steps)

    assert flops(lambda x: layer(x)[:, token].tanh()) < share * flops(lambda x: layer(x).tanh())
