"""Export leaves a model as it was, and keeps or refuses by name whatever a graph of ops would lose."""

# ruff: noqa: F811

import copy
import functools
import random

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import torch_weft
from support.exported import Lambda, assert_same, cpp, export  # noqa: F401

X = torch.tensor([[1.0, -2, 0.5], [3, 1, -1]])


def assert_gradients_follow(program, model):
    program.give(x=X)
    got = program("grad", 1, "output")
    model.train()(X).square().mean().backward()
    assert_same(got, {name: parameter.grad for name, parameter in model.named_parameters()})


class LowRank(nn.Linear):
    """It holds its update inside its weight while it is in eval. `merge` gets the weight and what to add."""

    def __init__(self, merge):
        super().__init__(3, 3)
        self.down, self.up = nn.Parameter(torch.randn(1, 3)), nn.Parameter(torch.randn(3, 1))
        self.merge, self.status = merge, {"merged": False}

    def train(self, mode=True):
        if self.status["merged"] == mode:
            with torch.no_grad():
                self.merge(self, (self.up @ self.down) * (-1 if mode else 1))
            self.status["merged"] = not mode
            self.bias.requires_grad_(mode)
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.status["merged"] else x @ self.down.T @ self.up.T)


MERGES = {
    "in_place": lambda layer, update: layer.weight.add_(update),
    "through_data": lambda layer, update: layer.weight.data.add_(update),
    "new_data": lambda layer, update: setattr(layer.weight, "data", layer.weight + update),
    "both": lambda layer, update: setattr(layer.weight, "data", layer.weight.add_(update).clone()),
    "new_parameter": lambda layer, update: setattr(layer, "weight", nn.Parameter(layer.weight + update)),
}


@pytest.mark.parametrize("starts_training", [True, False])
@pytest.mark.parametrize("merge", MERGES)
def test_weights_that_a_change_of_mode_merges(export, merge, starts_training):
    model = LowRank(MERGES[merge]).train(starts_training)
    before, weight = copy.deepcopy(model.state_dict()), model.weight
    facts = (weight.data_ptr(), weight._version, starts_training, starts_training, not starts_training)
    with pytest.raises(NotImplementedError, match=r"(?s)leave 'weight' with different values.*training=False"):
        export(model, X)
    program = export(model, X, training=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.weight is weight
    assert facts == (
        weight.data_ptr(),
        weight._version,
        model.training,
        model.bias.requires_grad,
        model.status["merged"],
    )
    assert_same(program.run(x=X), {"output": model(X)})


def test_a_train_that_raises_leaves_nothing_behind(tmp_path):
    model = LowRank(lambda layer, update: (layer.weight.add_(update), torch.rand(2), random.random(), 1 / 0))
    weight, states = model.weight.clone(), (torch.get_rng_state(), random.getstate())
    with pytest.raises(ZeroDivisionError):
        torch_weft.export(model, X, tmp_path / "model")
    assert torch.equal(model.weight, weight) and model.training
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]


def test_parameters_that_train_fixes_are_not_trained(export):
    class Model(Lambda):
        def train(self, mode=True):
            self.linear.bias.requires_grad_(False)
            return super().train(mode)

    model = Model(lambda m, x: m.linear(x))
    model.training = False
    program = export(model, X)
    program.give(x=X)
    assert model.linear.bias.requires_grad and list(program("grad", 1, "output")) == ["linear.weight"]


TABLES = {}
LAST = None


@functools.lru_cache(maxsize=4)
def remembered_table(size):
    return torch.arange(size).cos()


def global_table():
    global LAST
    LAST = torch.arange(3).cos() if LAST is None else LAST
    return LAST


class Slotted:
    __slots__ = ("table",)


def in_slot(holder):
    if not hasattr(holder, "table"):
        holder.table = torch.arange(3).cos()
    return holder.table


@pytest.mark.parametrize("fails", [False, True])
def test_caches_hold_nothing_of_the_trace(export, monkeypatch, fails):
    enclosed = []
    monkeypatch.setitem(globals(), "LAST", None)
    TABLES.clear()
    remembered_table.cache_clear()

    class Model(nn.Module):
        shared = None

        def __init__(self):
            super().__init__()
            self.nested, self.holder, self.visits = {"tables": {}}, Slotted(), np.zeros(1)

        def forward(self, x):
            table = torch.arange(3).cos()
            self.visits += 1
            enclosed.append(table)
            Model.shared = table if Model.shared is None else Model.shared
            tables = [self.nested["tables"].setdefault(3, table), TABLES.setdefault(3, table), enclosed[0]]
            y = x + sum([*tables, Model.shared, in_slot(self.holder), remembered_table(3), global_table()])
            return y.nonzero() if fails else y

    model = Model()
    try:
        program = export(model, X)
    except NotImplementedError as error:
        assert fails, error
    assert (model.nested, TABLES, enclosed, Model.shared, LAST) == ({"tables": {}}, {}, [], None, None)
    assert not hasattr(model.holder, "table") and model.visits == 0 and type(remembered_table(3)) is torch.Tensor
    if not fails:
        assert_same(program.run(x=X), {"output": model(X)})


def test_what_a_hook_collects_is_left_as_it_was(tmp_path):
    model, seen = nn.Sequential(nn.Linear(3, 3)), {"before": 1}
    model[0].register_forward_hook(lambda module, inputs, output: seen.update(output=output))
    torch_weft.export(model, X, tmp_path / "model")
    assert seen == {"before": 1}


def carry_state(module, x):
    module.state = x.mean(0) + getattr(module, "state", 0)
    return x + module.state


def count_calls(module, x):
    module.calls = getattr(module, "calls", 0) + 1
    return x * module.calls


def first_seen(name, make):
    return lambda module, x: x + vars(module).setdefault(name, make(x))


def then(effect):
    """The linear layer's result, after `effect` has had it and the layer."""

    def forward(module, x):
        y = module.linear(x)
        effect(y, module.linear)
        return y * module.linear(x)

    return forward


def mask_through_data(_, layer):
    layer.weight.data *= torch.ones(3, 3).tril()


def write_a_row_unseen(y, _):
    with torch.no_grad():
        y[:, 0].zero_()


ALWAYS_REFUSED = {
    "assigned_data": (
        then(lambda _, layer: setattr(layer.weight, "data", layer.weight.data * 2)),
        r"assigns to .*\.data",
    ),
    "assigned_activation": (then(lambda y, _: setattr(y, "data", y.sign())), r"assigns to .*\.data"),
    "python": (lambda m, x: x if random.random() < 0.5 else -x, "Python's random"),
    "numpy": (lambda m, x: x * float(np.random.rand()), "numpy.random"),
    "own_generator": (lambda m, x: x * float(m.generator.random()), "numpy.random"),
    "seed": (lambda m, x: (torch.manual_seed(0), x + torch.rand(3))[1], "seeds PyTorch's generator"),
    "carried_state": (carry_state, "keeps state in Python"),
    "counter": (count_calls, "keeps state in Python"),
    "first_input": (first_seen("reference", lambda x: x.sum(0)), "keeps state in Python"),
    "first_draw": (first_seen("noise", lambda x: torch.rand(3)), "keeps state in Python"),
}


@pytest.mark.parametrize("case", ALWAYS_REFUSED)
def test_what_no_graph_can_hold_is_refused(tmp_path, case):
    forward, message = ALWAYS_REFUSED[case]
    model = Lambda(forward)
    model.generator = np.random.default_rng(0)

    def state():
        generators = (random.getstate(), np.random.get_state()[1:3], model.generator.bit_generator.state)
        return repr(generators), torch.get_rng_state().tolist(), model.linear.weight.tolist(), list(vars(model))

    before = state()
    with pytest.raises(NotImplementedError, match=message):
        torch_weft.export(model, X, tmp_path / "model", training=False)
    assert state() == before


REFUSED_FOR_TRAINING = {
    "data": (mask_through_data, r"mul_ writes through \.data"),
    "activation_data": (lambda y, _: y.data.clamp_(0, 1), r"clamp_ writes through \.data"),
    "detached": (lambda y, _: torch.neg(X[:1].expand_as(y), out=y.detach()), r"neg writes through \.data, detach"),
    "view_under_no_grad": (write_a_row_unseen, "zero_ writes through .* no_grad"),
    "detach_": (lambda y, _: y.detach_(), "detach_ stops a gradient"),
    "requires_grad": (lambda _, layer: layer.requires_grad_(False), "requires_grad_ stops a gradient"),
    "tensor_hook": (lambda y, _: y.requires_grad and y.register_hook(torch.neg), "calls register_hook"),
    "node_hook": (lambda y, _: y.grad_fn and y.grad_fn.register_prehook(lambda g: (-g[0],)), "hook on AddmmBackward"),
}


@pytest.mark.parametrize("case", REFUSED_FOR_TRAINING)
def test_what_would_change_a_gradient_is_exported_for_inference_alone(export, case):
    effect, message = REFUSED_FOR_TRAINING[case]
    model = Lambda(then(effect))
    with pytest.raises(NotImplementedError, match=f"(?s){message}.*training=False"):
        export(model, X)
    program = export(model, X, training=False)
    assert model.linear.weight.requires_grad
    assert_same(program.run(x=X), {"output": model(X)})
    assert_same(program("weights"), model.state_dict())


OLDER_THAN_THE_TRACE = {
    "module_hook": (lambda m: m.linear.register_full_backward_hook(print), "module 'linear' has a backward hook"),
    "module_pre_hook": (lambda m: m.register_full_backward_pre_hook(print), "the model has a backward hook"),
    "old_module_hook": (lambda m: m.linear.register_backward_hook(print), "module 'linear' has a backward hook"),
    "parameter_hook": (lambda m: m.linear.bias.register_hook(torch.neg), "parameter 'linear.bias' has a hook"),
    "derived": (lambda m: setattr(m, "offset", m.linear.bias * 2), "computed from its parameters outside forward"),
    "view": (lambda m: setattr(m, "offset", m.linear.weight.detach()[1]), "keeps a view of 'linear.weight'"),
    "tied": (lambda m: setattr(m, "other", nn.Parameter(m.linear.weight.T)), "see one memory in two ways"),
}


@pytest.mark.parametrize("case", OLDER_THAN_THE_TRACE)
def test_what_fine_tuning_would_not_follow_is_exported_for_inference_alone(export, case):
    prepare, message = OLDER_THAN_THE_TRACE[case]
    model = Lambda(lambda m, x: m.linear(x) + getattr(m, "offset", 0))
    prepare(model)
    with pytest.raises(NotImplementedError, match=message):
        export(model, X)
    with torch.no_grad():
        assert_same(export(model, X, training=False).run(x=X), {"output": model(X)})


def test_a_table_that_eval_makes_from_parameters_is_exported_for_inference_alone(export):
    class Model(Lambda):
        @torch.no_grad()
        def train(self, mode=True):
            self.table = None if mode else self.linear.bias.data.exp()
            return super().train(mode)

    model = Model(lambda m, x: x + (m.linear.bias.exp() if m.training else m.table))
    with pytest.raises(NotImplementedError, match="computed from its parameters outside forward"):
        export(model, X)
    assert_same(export(model, X, training=False).run(x=X), {"output": model(X)})


def test_a_lookup_that_limits_norms_is_exported_for_inference_alone(tmp_path):
    with pytest.raises(NotImplementedError, match="embedding writes to a tensor that needs a gradient"):
        torch_weft.export(nn.Embedding(5, 3, max_norm=0.5), torch.tensor([1, 2]), tmp_path / "model")


def test_harmless_writes_and_other_ways_to_a_weight_are_kept(export):
    def forward(module, x):
        y = F.linear(x, module.listed[0], module.linear.bias)
        module.total.data *= 0.5
        module.total.data.add_(y.detach().mean(0))
        with torch.no_grad():
            torch.add(module.total, module.linear.bias, out=module.total)
        mask = vars(module).setdefault("mask", x.new_ones(3).cumsum(0))
        return y * y.sigmoid().detach().clamp_(0.4, 0.6) * module.total * mask

    model = Lambda(forward)
    model.listed = [model.linear.weight]
    program = export(model, X)
    assert_gradients_follow(program, model)
    assert_same(program("weights"), model.state_dict())


def test_layers_that_keep_their_weights_in_attributes(export):
    model = Lambda(lambda m, x: m.recurrent(m.linear(x)[:, None].expand(-1, 2, -1))[0])
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(model.linear)
    model.recurrent = nn.GRU(3, 2, batch_first=True)
    assert_gradients_follow(export(model, X), model)


def test_any_byte_but_zero_is_true(export):
    def flags(*values):
        return torch.tensor(values, dtype=torch.uint8).view(torch.bool)

    model = Lambda(lambda m, x: x * m.mask + m.plain)
    model.register_buffer("mask", flags(0, 255, 2))
    model.plain = flags(128, 0, 1)
    program = export(model, X)
    assert_same(program.run(x=X), {"output": X * torch.tensor([0, 1, 1]) + torch.tensor([1, 0, 1])})
    stored = safetensors.torch.load_file(program.folder / "model.safetensors")["mask"]
    assert stored.view(torch.uint8).tolist() == [0, 1, 1] and model.mask.view(torch.uint8).tolist() == [0, 255, 2]
