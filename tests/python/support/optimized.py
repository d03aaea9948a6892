"""Optimised twins of models, and how they ran."""

import copy

import torch

import torch_weft
from support import assert_close
from torch_weft._compat import CALL_ATTRIBUTE
from torch_weft._optimize.entry import as_written


class Lambda(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def twin(model, **settings):
    return torch_weft.optimize(copy.deepcopy(model), **settings)


def entry_of(module):
    return getattr(module, CALL_ATTRIBUTE)


def entries(model):
    return [entry for entry in map(entry_of, model.modules()) if entry]


def refusals(model):
    return [reason for entry in entries(model) for reason in entry.refusals.values()]


def traces(model):
    return sum(len(entry.traces) for entry in entries(model))


def plans():
    return torch_weft.stats()["plans_built"]


def agrees(model, *args, **kwargs):
    """With the module's own Python, in the state that it has now."""
    with as_written():
        want = model(*copy.deepcopy(args), **copy.deepcopy(kwargs))
    got = model(*args, **kwargs)
    assert_close(got, want)
    return got
