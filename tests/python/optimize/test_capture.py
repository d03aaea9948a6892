"""The tracer gives eager's results and effects, and leaves to Dynamo what it cannot."""

import collections
import copy
import dataclasses
import functools
import gc
import io
import pickle
import random
import threading
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_weft
from support import assert_close, channels_last, conv_block, sliced
from support.optimized import Lambda, agrees, entry_of, plans, refusals, traces, twin

pytestmark = pytest.mark.usefixtures("no_grad")
Pair = collections.namedtuple("Pair", "first second")


def write_through_views(x):
    y = x * 2
    row, turned = y[1], y.t()
    turned[2:4] += 1
    y.view(-1)[::5].mul_(3)
    y.permute(1, 0).unsqueeze(0).relu_()
    return y + row


def write_other_dtypes(x):
    counts = torch.zeros(x.shape, dtype=torch.int32)
    counts += x > 0
    half = x.half()
    half *= x
    half[:, 0] = 1.5
    return counts, half


CAPTURED = {
    "writes through views": write_through_views,
    "writes of other dtypes": write_other_dtypes,
    "views of one result": lambda x: (y := x.sin(), y[0], y.t(), y.split(2, 1)[1]),
    "views of the input": lambda x: (x, x[1:], x.t()),
    "sizes": lambda x: (x.shape, x.numel() // 2, x.view(x.shape[1], -1) / x.size(0), len(x)),
    "sizes as floats": lambda x: x * x.shape[1] ** -0.5 + x.shape[0] / 3,
    "sizes as ints": lambda x: x + (isinstance(x.shape[0], int) + sum(range(x.shape[1]))),
    "constants": lambda x: x[:, [2, 0]] * torch.tensor([1.0, -0.0]),
    "branches on sizes": lambda x: x.cos() if x.shape[0] > 4 and x.shape[1] % 2 else x.sin(),
    "branches on values": lambda x: x.cos() if (x > -1.5).all() else x * x.argmax().item(),
    "containers": lambda x: {"pair": Pair(x + 1, [x * 2]), "best": x.max(1), 3: None},
    "autocast": lambda x: torch.autocast("cpu")(lambda: (x @ x.T).dtype == torch.bfloat16)() * x,
}


@pytest.mark.parametrize("name", CAPTURED)
def test_it_captures(name):
    model = twin(Lambda(CAPTURED[name]))
    for shape in [(4, 6), (4, 6), (5, 7), (9, 6), (4, 6)]:
        agrees(model, torch.randn(shape))
    assert not refusals(model) and traces(model)


def test_results_share_memory_as_in_eager():
    model = twin(Lambda(lambda x: (y := x + 1, y[0], x[1], y.clone(), x.contiguous())))
    x = torch.zeros(3, 4)
    whole, row, own, apart, same = model(x)
    row += 1
    own += 5
    assert whole[0, 0] == 2 and x[1, 0] == 5 and apart[0, 0] == 1 and same is x


@pytest.mark.parametrize("layout", [torch.clone, channels_last, sliced])
def test_layouts(layout):
    model = twin(conv_block().eval(), freeze=True)
    for given in (layout, torch.clone, channels_last):
        x = given(torch.randn(2, 8, 5, 6))
        assert agrees(model, x).is_contiguous() == (given is not channels_last)
    assert not refusals(model) and torch_weft.stats()["layout_copies"] == 0


def test_writes_to_inputs_and_buffers():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x, y):
            x[0] += 1
            self.total += y[0]
            return self.total * 2

    plain = Counting()
    model = twin(plain, freeze=True)
    for overlaps in (False, False, True, False):
        x = torch.randn(2, 3)
        ours, version = x.clone(), model.total._version
        assert_close(model(ours, ours[:] if overlaps else x + 1), plain(x, x[:] if overlaps else x + 1))
        assert_close(ours, x)
        assert model.total._version > version


def test_objects_are_changed_and_made():
    @dataclasses.dataclass
    class Memory:
        steps: int
        seen: list

    def step(x, memory):
        memory.steps += 1
        memory.seen[0] = memory.seen[0] + x * memory.steps
        return Memory(memory.steps * 2, memory.seen)

    model, memory = twin(Lambda(step)), Memory(2, [torch.zeros(3)])
    for count in range(3, 30):
        made = model(torch.ones(3), memory)
        assert made.seen is memory.seen and (memory.steps, made.steps) == (count, 2 * count)
    assert memory.seen[0][0] == sum(range(3, 30)) and traces(model) == 2 and plans() <= 3


def test_a_table_that_is_made_once():
    class Lazy(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(3.0) + x
            return x + self.table + ones(x.shape[0])

    ones = functools.cache(lambda count: torch.ones(count))
    model = twin(Lazy())
    for value in (1.0, 2.0, 3.0):
        assert_close(model(torch.full((3,), value)), torch.arange(3.0) + 2 + value)
    assert type(model.table) is torch.Tensor and not refusals(model)


def test_a_hook_sees_each_call():
    model, seen = twin(nn.Sequential(nn.Linear(3, 3), nn.ReLU())), []
    x = torch.randn(2, 3)
    model(x)
    model[0].register_forward_hook(lambda _, __, y: seen.append(y))
    for count in range(1, 9):
        model(x * count)
        assert len(seen) == count and type(seen[-1]) is torch.Tensor
        assert_close(seen[-1], F.linear(x * count, model[0].weight, model[0].bias))


def test_what_is_not_captured_runs_once_and_is_named(allow_fallbacks, capsys):
    def noisy(x):
        calls.append(x + 1)
        print("here")
        return x * 2

    calls = []
    model = twin(Lambda(noisy))
    with pytest.warns(
        UserWarning, match=r"leaves a part of Lambda \(.*test_capture.py, line \d+\) to PyTorch"
    ) as caught:
        for _ in range(3):
            assert_close(model(torch.ones(2)), torch.full((2,), 2.0))
    assert len(caught) == 1 and capsys.readouterr().out == "here\n" * 3
    assert [type(x) for x in calls] == [torch.Tensor] * 3 and "print" in refusals(model)[0]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * random.random(),
        lambda x: F.dropout(x, 0.5),
        lambda x: x[x > 0],
        lambda x: torch.linalg.inv(x),
        lambda x: torch.from_numpy(x.numpy() * 2),
        lambda x: x.clone().t_(),
    ],
)
def test_the_rest_is_left_to_dynamo(function, allow_fallbacks):
    model = twin(Lambda(function))
    for seed in range(3):
        x, results = torch.randn(3, 3), []
        for route in (model, function):
            random.seed(seed), torch.manual_seed(seed)
            results.append(route(x))
        assert_close(*results)
    assert refusals(model)


def test_bad_input_raises_as_in_eager_and_changes_nothing():
    model = twin(nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 2)))
    with pytest.raises(RuntimeError, match="indices"):
        model(torch.randn(3))
    with pytest.raises(IndexError, match="index 7 is out of range"):
        model(torch.tensor([1, 7]))
    agrees(model, torch.tensor([1, 4]))
    assert not refusals(model)


def test_settings_are_checked():
    model = nn.Linear(16, 16)
    for given, message in [({"quantize": "int2"}, "'int8', 'int4' or None"), ({"freeze": "yes"}, "True or False")]:
        with pytest.raises(ValueError, match=message):
            torch_weft.optimize(model, **given)
    with pytest.raises(TypeError, match=r"got a function, expected a torch\.nn\.Module"):
        torch_weft.optimize(lambda x: x)
    assert torch_weft.optimize(model, quantize=" INT8 ") is model and model.weight.bits == 8


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_copies_and_pickles(quantize):
    model, x = twin(nn.Sequential(nn.Linear(32, 16), nn.ReLU()), quantize=quantize), torch.randn(2, 32)
    want = model(x)
    copied, file = copy.deepcopy(model), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for other in (copied, pickle.loads(pickle.dumps(model)), torch.load(file, weights_only=False)):
        assert_close(other(x), want)
    assert entry_of(copied).module is copied and traces(copied) == 1
    copied[0].bias += 1
    assert_close(model(x), want)
    assert quantize or b"torch_weft" not in pickle.dumps(model)


def test_a_model_is_freed():
    model = twin(conv_block().eval(), freeze=True)
    model(torch.randn(1, 8, 4, 4))
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


def test_threads_share_a_model():
    plain, results = nn.Sequential(nn.Linear(8, 8), nn.GELU()), types.SimpleNamespace(errors=[])
    model = twin(plain, freeze=True)

    @torch.no_grad()
    def work(first):
        for rows in range(first, 40, 4):
            x = torch.randn(rows, 8)
            results.errors.append(float((model(x) - plain(x)).abs().max()))

    threads = [threading.Thread(target=work, args=(first,)) for first in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results.errors) == 39 and max(results.errors) < 1e-5


def test_training_and_inference_take_turns():
    plain = conv_block()
    model = twin(plain, freeze=True)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, fused=True) for each in (plain, model)]
    for _ in range(3):
        x = torch.randn(2, 8, 4, 4)
        for each, optimizer in zip((plain, model), optimizers, strict=True):
            with torch.enable_grad():
                optimizer.zero_grad()
                each.train()(x).square().mean().backward()
            optimizer.step()
        assert_close(model.eval()(x), plain.eval()(x))
    assert traces(model) == 1


def test_other_tools_still_take_the_model(tmp_path):
    model, x = twin(conv_block().eval()), torch.randn(2, 8, 4, 4)
    want = model(x)
    assert_close(torch.compile(model, backend="weft", fullgraph=True)(x), want)
    assert_close(torch.export.export(model, (x,)).module()(x), want)
    torch_weft.export(model, x, tmp_path / "model", training=False)
    assert_close(torch_weft.load(tmp_path / "model")(x), want)
    with pytest.warns(UserWarning, match="a function transform"):
        assert_close(torch.vmap(model)(x[None])[0], want)
