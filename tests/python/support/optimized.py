"""Optimised twins of models, and how they ran."""

import copy

import torch

import torch_weft
from support import assert_close
from torch_weft._compat import CALL_ATTRIBUTE
from torch_weft._optimize.entry import _thread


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


def refusals(model):
    return [reason for module in model.modules() for reason in entry_of(module).refusals.values()]


def traces(model):
    return sum(len(entry_of(module).traces) for module in model.modules())


def plans():
    return torch_weft.stats()["plans_built"]


def agrees(model, *args, **kwargs):
    """With the module's own Python, in the state that it has now."""
    _thread.is_inside = True
    try:
        want = model(*copy.deepcopy(args), **copy.deepcopy(kwargs))
    finally:
        _thread.is_inside = False
    got = model(*args, **kwargs)
    assert_close(got, want)
    return got
