"""No change to a model, to what its code reads or to its inputs meets a graph that was traced before it."""

import contextvars
import os
import sqlite3
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import in_a_new_process
from support.optimized import Lambda, agrees, refusals, traces, twin
from torch_weft._optimize import store

pytestmark = pytest.mark.usefixtures("no_grad")
GLOBAL = 1.0
VARIABLE = contextvars.ContextVar("factor", default=1.0)


def helper(x, by=1.0):
    return x * by


class Slotted:
    __slots__ = ("value",)


class Everything(nn.Module):
    shared = 1.0

    def __init__(self):
        super().__init__()
        self.linear, self.layers = nn.Linear(4, 4), nn.ModuleList([nn.Tanh()])
        self.register_buffer("shift", torch.ones(4))
        self.plain, self.scale, self.config = torch.ones(4), 1.0, types.SimpleNamespace(depth={"a": [1.0]})
        self.factor1, self.flags, self.array, self.slotted = 1.0, {"a"}, np.ones(2), Slotted()
        self.slotted.value, self.unread, closed = 1.0, 0, 1.0

        def rebind(value):
            nonlocal closed
            closed = value

        self.read, self.rebind = lambda: closed, rebind

    def forward(self, x):
        x = F.relu(self.linear(x)) + self.shift * self.plain
        for layer in self.layers:
            x = layer(x)
        factors = [self.scale, self.shared, self.config.depth["a"][0], GLOBAL, VARIABLE.get(), self.read()]
        factors += [getattr(self, f"factor{len(self.flags) > 0:d}"), getattr(self, "optional", 1), len(self.flags)]
        factors += [float(self.array[0]), self.slotted.value, float(os.environ.get("FACTOR", 1)), 1 + self.training]
        return helper(x) * sum(factors)


def set_variable(_, monkeypatch):
    token = VARIABLE.set(2.0)
    return lambda: VARIABLE.reset(token)


CHANGES = {
    "an attribute": lambda m, _: setattr(m, "scale", 2.0),
    "a new attribute": lambda m, _: setattr(m, "optional", 2),
    "a computed name": lambda m, _: setattr(m, "factor1", 2.0),
    "a class's attribute": lambda m, patch: patch.setattr(Everything, "shared", 2.0),
    "a nested list": lambda m, _: m.config.depth["a"].insert(0, 2.0),
    "a set": lambda m, _: m.flags.add("b"),
    "an array": lambda m, _: m.array.fill(2),
    "a slot": lambda m, _: setattr(m.slotted, "value", 2.0),
    "a closure": lambda m, _: m.rebind(2.0),
    "a global": lambda m, patch: patch.setitem(globals(), "GLOBAL", 2.0),
    "a default": lambda m, patch: patch.setattr(helper, "__defaults__", (2.0,)),
    "a function's code": lambda m, patch: patch.setattr(helper, "__code__", (lambda x, by=1: -x).__code__),
    "a context variable": set_variable,
    "the environment": lambda m, patch: patch.setenv("FACTOR", "2"),
    "a function of PyTorch's": lambda m, patch: patch.setattr(F, "relu", torch.sigmoid),
    "a class's method": lambda m, patch: patch.setattr(nn.Tanh, "forward", lambda _, x: x),
    "an instance's method": lambda m, _: setattr(m.layers[0], "forward", torch.cos),
    "a module's class": lambda m, _: setattr(m.layers[0], "__class__", nn.Sigmoid),
    "the mode": lambda m, _: m.train(),
    "a new layer": lambda m, _: m.layers.append(nn.Sigmoid()),
    "a replaced layer": lambda m, _: setattr(m, "linear", nn.Linear(4, 4)),
    "a hook": lambda m, _: m.linear.register_forward_hook(lambda *given: given[2] * 2).remove,
    "a hook on all modules": lambda m, _: (
        nn.modules.module.register_module_forward_hook(lambda *given: -given[2]).remove
    ),
    "a weight's values": lambda m, _: m.linear.weight.mul_(2),
    "a weight's data": lambda m, _: m.linear.weight.data.mul_(2),
    "a weight's memory": lambda m, _: setattr(m.linear.weight, "data", torch.randn(4, 4).t()),
    "a new weight": lambda m, _: setattr(m.linear, "weight", nn.Parameter(torch.randn(4, 4))),
    "no bias": lambda m, _: setattr(m.linear, "bias", None),
    "a loaded state": lambda m, _: m.load_state_dict(Everything().state_dict()),
    "a buffer's dtype": lambda m, _: setattr(m.shift, "data", torch.full((4,), 2.0, dtype=torch.float64)),
    "a plain tensor": lambda m, _: m.plain.add_(1),
}


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name, freeze, monkeypatch):
    model, x = twin(Everything().eval(), freeze=freeze), torch.randn(8, 4)
    before = agrees(model, x)
    undo = CHANGES[name](model, monkeypatch)
    try:
        assert not torch.allclose(agrees(model, x).float(), before)
    finally:
        if isinstance(undo, (types.FunctionType, types.MethodType)):
            undo()
    assert not refusals(model)


def test_what_is_not_read_costs_no_trace():
    model = twin(Everything().eval())
    for step in range(5):
        model.unread, model.scale = step, float("1")
        setattr(model, f"new{step}", step)
        agrees(model, torch.randn(8, 4))
    assert traces(model) == 1


def test_arguments_are_told_apart():
    model = twin(Lambda(lambda x, y, by=1, *rest: (x + 2 * y) * by + len(rest)))
    x, y = torch.ones(3, 3, dtype=torch.int64), torch.arange(9).view(3, 3)
    calls = [(x, x), (x, y), (x, y, 1.0), (x, y, True), (x, y, 1, None), (x.int(), y.int()), (x, y[:1]), (x[:2], y[:2])]
    for call in [*calls, (x, y.t()), (x.float(), y, -0.0), (x.float(), y, 0.0), *calls]:
        assert agrees(model, *call).signbit().equal(model.function(*call).signbit())


def test_an_input_that_needs_a_gradient_gets_one():
    model, x = twin(Lambda(torch.sin)), torch.randn(3)
    with torch.enable_grad():
        assert not model(x).requires_grad
        assert model(x.requires_grad_()).requires_grad


def test_endless_new_arguments_go_to_dynamo():
    model = twin(Lambda(lambda x, by: x * by))
    for step in range(40):
        agrees(model, torch.ones(2), step / 7)
    assert traces(model) <= 16


SCRIPT = """
from torch_weft._optimize import tracer
made, make = [], tracer.make_template
tracer.make_template = lambda *given: made.append(1) or make(*given)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.{layer}).requires_grad_(False)
x = torch.randn({rows}, 4)
want = model(x)
torch.testing.assert_close(torch_weft.optimize(model)(x), want)
print(len(made))
"""


def templates_made(folder, layer="LeakyReLU(0.1)", rows=5):
    return int(in_a_new_process(SCRIPT.format(layer=layer, rows=rows), XDG_CACHE_HOME=str(folder)))


def test_templates_are_kept_between_processes(tmp_path):
    command = [sys.executable, "-c", "import torch, torch_weft\n" + SCRIPT.format(layer="LeakyReLU(0.1)", rows=5)]
    writers = [subprocess.Popen(command, env={**os.environ, "XDG_CACHE_HOME": str(tmp_path)}) for _ in range(2)]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert templates_made(tmp_path, rows=9) == 0
    assert templates_made(tmp_path, "LeakyReLU(0.2)") == 1


@pytest.mark.parametrize("damage", ["torn", "noise", "rows", "a folder", "another version"])
def test_a_damaged_cache_only_costs_time(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(store, "MOST_ON_DISK", 3)
    path = tmp_path / "torch-weft" / "templates.sqlite"
    for round in range(3):
        store.forget()
        agrees(twin(Everything().eval()), torch.randn(8, 4))
        if round > 0:
            continue
        with sqlite3.connect(path) as database:
            assert database.execute("SELECT count(*) FROM templates").fetchone() == (3,)
            if damage == "rows":
                database.execute("UPDATE templates SET data = (SELECT data FROM templates LIMIT 1)")
        data = path.read_bytes()
        path.write_bytes({"torn": data[: len(data) // 2], "noise": os.urandom(len(data))}.get(damage, data))
        if damage == "a folder":
            path.unlink(), path.mkdir()
        if damage == "another version":
            monkeypatch.setattr(store, "_versions", lambda: b"other")
