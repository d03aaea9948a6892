import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

from support import assert_close, moved
from support.optimized import twin

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 19, 2, batch_first=True),
    "bidirectional_lstm": lambda: nn.LSTM(5, 7, 2, bidirectional=True, batch_first=True),
    "gru": lambda: nn.GRU(5, 33, bidirectional=True, bias=False, batch_first=True),
    "relu": lambda: nn.RNN(5, 6, nonlinearity="relu", batch_first=True),
}


class Tagger(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths=None):
        if lengths is None:
            return self.layer(x.tanh())
        y, last = self.layer(pack_padded_sequence(x.tanh(), lengths, batch_first=True, enforce_sorted=False))
        return pad_packed_sequence(y, batch_first=True)[0], last


def results_and_gradients(model, x, *lengths):
    x = x.to(next(model.parameters()).device, copy=True).requires_grad_()
    results = tree_leaves(model(x, *lengths))
    gradients = torch.autograd.grad(sum(y.sin().sum() for y in results), [x, *model.parameters()])
    return [y.cpu() for y in (*results, *gradients)]


@pytest.mark.filterwarnings("ignore:.*graph break")
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("route", ["optimize", "device"])
@pytest.mark.parametrize("name", LAYERS)
def test_training_at_any_length(device, name, route, is_packed):
    model = Tagger(LAYERS[name]())
    ours = twin(model) if route == "optimize" else copy.deepcopy(model).to(device)
    for length in (4, 9, 1, 30):
        args = torch.randn(3, length, 5), *[torch.randint(1, length + 1, (3,))] * is_packed
        with torch.profiler.profile() as profile:
            got = results_and_gradients(ours, *args)
        assert_close(got, results_and_gradients(model, *args))
        assert not [event.name for event in profile.events() if "mkldnn_rnn" in event.name or "sigmoid" in event.name]


def test_a_plan_does_not_grow_with_the_sequence(no_grad):
    model = twin(LAYERS["lstm"]())
    short, long = (moved("plan_cache_bytes", lambda n=n: model(torch.randn(2, n, 5))) for n in (8, 400))
    assert short > 0 and long < 2 * short
