"""What torch_weft.export writes, refuses and leaves alone, and what weft::load makes of it."""

# ruff: noqa: F811

import collections
import copy
import json
import subprocess
import sys
import zlib

import pytest
import safetensors.torch
import torch
from torch import nn

import torch_weft
from support import assert_close, conv_block, randomise
from support.exported import CppError, Lambda, assert_same, cpp, export  # noqa: F401


def tied_model():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7), nn.BatchNorm1d(2))
    model[1].weight = model[0].weight
    return randomise(model)


def test_the_file_is_safetensors_with_pytorchs_names(tmp_path):
    model, path = tied_model(), tmp_path / "model.safetensors"
    torch_weft.export(model, torch.randint(7, (3, 2)), path)
    tensors = safetensors.torch.load_file(path)
    torch.testing.assert_close(
        tensors, {k: v for k, v in model.state_dict().items() if k != "1.weight"}, rtol=0, atol=0
    )
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert metadata["weft.version"] == "1"
    assert int(metadata["weft.crc32"]) == zlib.crc32(metadata["weft.model"].encode())
    weights = json.loads(metadata["weft.model"])["weights"]
    assert weights[0]["names"] == ["0.weight", "1.weight"]
    assert [weight["role"] for weight in weights] == ["parameter"] * 4 + ["buffer"] * 3
    for weight in weights:
        assert weight["crc32"] == zlib.crc32(tensors[weight["names"][0]].numpy().tobytes())
    assert [file.name for file in tmp_path.iterdir()] == [path.name]


def test_a_file_that_the_safetensors_package_wrote_again_still_loads(export):
    model, x = tied_model().eval(), torch.randint(7, (3, 2))
    program = export(model, x)
    with safetensors.safe_open(program.folder / "model.safetensors", "pt") as file:
        tensors = {name: file.get_tensor(name) for name in list(file.keys())}
        safetensors.torch.save_file(tensors, program.folder / "again.safetensors", file.metadata())
    safetensors.torch.save_file(tensors, program.folder / "plain.safetensors")
    program("load", "again.safetensors")
    assert_same(program.run(input=x), {"output": model(x)})
    with pytest.raises(CppError, match="weights alone has no graph"):
        program("load", "plain.safetensors")


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(tmp_path, fails):
    def forward(module, x):
        module.last = x
        module.total = module.total + x.mean(0)
        return module.norm(module.linear(x)) + (x.sum().item() if fails else 0)

    model = Lambda(forward)
    model.norm = nn.BatchNorm1d(3)
    model.linear.eval()
    before, members = copy.deepcopy(model.state_dict()), [*model.parameters(), *model.buffers()]
    x, random_state = torch.randn(4, 3), torch.get_rng_state()
    try:
        torch_weft.export(model, x, tmp_path / "model")
    except NotImplementedError:
        assert fails
    assert (tmp_path / "model").exists() != fails
    assert [module.training for module in model.modules()] == [True, False, True]
    assert all(a is b for a, b in zip(members, [*model.parameters(), *model.buffers()], strict=True))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not hasattr(model, "last")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.backends.mkldnn.enabled and not torch.compiler.is_compiling()


@pytest.mark.parametrize("example_batch", [1, 4])
def test_any_batch_size_runs(export, example_batch):
    model = nn.Sequential(conv_block(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)).eval()
    program = export(model, torch.randn(example_batch, 4, 5, 5))
    for batch in (1, 2, 5, 0):
        x = torch.randn(batch, 4, 5, 5)
        assert_same(program.run(input=x), {"output": model(x)})


@pytest.mark.parametrize(
    "forward",
    [lambda m, x: x * 2 if x.shape[0] == 1 else x + 1, lambda m, x: m.linear(x[:, None].squeeze()).softmax(-1)],
    ids=["branch", "squeeze"],
)
def test_code_that_treats_size_one_apart_is_followed(export, forward):
    model = Lambda(forward)
    program = export(model, torch.randn(1, 3), training=False)
    for x in (torch.randn(1, 3), torch.randn(3, 3)):
        assert_same(program.run(x=x), {"output": model(x)})


def test_sizes_that_take_another_branch_are_refused(export):
    model = Lambda(lambda m, x: x * 2 if x.shape[0] % 2 == 0 and x.shape[0] < 7 else -x)
    program = export(model, torch.randn(4, 3))
    for x in (torch.randn(6, 3), torch.randn(1, 3)):
        assert_same(program.run(x=x), {"output": model(x)})
    with pytest.raises(CppError, match=r"got batch = 3 in the input 'x', expected .*Mod\(batch, 2\) == 0"):
        program.run(x=torch.randn(3, 3))
    with pytest.raises(CppError, match="got batch = 8 in the input 'x', expected batch < 7"):
        program.run(x=torch.randn(8, 3))


def test_a_batch_norm_in_training_refuses_one_value_as_pytorch_does(export):
    program = export(nn.BatchNorm1d(3), torch.randn(1, 3))
    program.run(input=torch.randn(1, 3))
    with pytest.raises(CppError, match="expected batch != 1 in training"):
        program.run(training=True)


def test_nested_and_keyword_inputs_and_outputs_have_names(export):
    Pair = collections.namedtuple("Pair", "low high")

    class Model(nn.Module):
        def forward(self, parts, unused=None, *, scale, flip):
            total = (parts[0] + parts[1]["b"]) * scale
            return {"range": Pair(*total.flip(1).aminmax(dim=0)) if flip else None, "rest": [total, None, parts[0]]}

    a, b, scale = torch.randn(2, 5), torch.randn(2, 5), torch.tensor(3.0)
    axes = {"parts.0": {-1: "width"}, "parts.1.b": {1: "width"}}
    program = export(Model(), {"parts": [a, {"b": b}], "scale": scale, "flip": True}, dynamic_axes=axes)
    a, b = torch.randn(2, 7), torch.randn(2, 7)
    want = Model()([a, {"b": b}], scale=scale, flip=True)
    assert_same(
        program.run(**{"parts.0": a, "parts.1.b": b, "scale": scale}),
        {"range.low": want["range"].low, "range.high": want["range"].high, "rest.0": want["rest"][0], "rest.2": a},
    )


def test_gradients_and_updates_follow_pytorch(export):
    def forward(module, x):
        with torch.no_grad():
            target = module.linear(x).tanh()
            module.total.mul_(0.5).add_(target.mean(0))
        module.calls = module.calls + 1
        y = module.frozen_norm(module.norm(module.linear(x) * module.plain))
        return module.fixed(module.tied(y)) * module.linear(x).detach() - target + module.total

    model = Lambda(forward)
    model.norm, model.frozen_norm = nn.BatchNorm1d(3), nn.BatchNorm1d(3).eval()
    model.fixed, model.tied = nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3)
    model.tied.weight, model.plain = model.linear.weight, torch.tensor([1.0, 2.0, 3.0])
    model.register_buffer("calls", torch.tensor(0))
    program = export(randomise(model), torch.randn(4, 3))
    for training in (True, False, False):
        x = torch.randn(6, 3)
        if not training:
            model.eval()
        model.zero_grad()
        model(x).square().mean().backward()
        program.give(x=x)
        wanted = {name: p.grad for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
        assert_same(program("grad", int(training), "output"), wanted)
        assert_same(program.run(training), {"output": model(x)})
        assert_same(program("weights"), model.state_dict())


def test_dropout_is_on_in_training_alone(export):
    program = export(nn.Dropout(0.25).eval(), torch.ones(2, 1000))
    assert_same(program.run(input=torch.ones(4, 1000)), {"output": torch.ones(4, 1000)})
    first, second = (program.run(training=True)["output"] for _ in range(2))
    assert_close(first.unique(), torch.tensor([0, 4 / 3], dtype=torch.float64))
    assert 0.2 < (first == 0).double().mean() < 0.3
    assert not torch.equal(first, second)


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.round())
    backward = staticmethod(lambda context, gradient: gradient)


def test_a_backward_in_python_is_exported_for_inference_alone(export):
    model, x = Lambda(lambda m, x: Rounded.apply(m.linear(x))), torch.randn(4, 3)
    with pytest.raises(NotImplementedError, match=r"(?s)RoundedBackward.*training=False"):
        export(model, x)
    program = export(model, x, training=False)
    assert_same(program.run(x=x), {"output": model(x)})
    with pytest.raises(CppError, match="exported with training=False"):
        program.run(training=True)


@torch.library.custom_op("weft_export_test::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x + 1


mystery.register_fake(torch.empty_like)


def clamp_unseen(module, x):
    y = module.linear(x)
    with torch.no_grad():
        y.clamp_(0, 1)
    return y


REFUSALS = {
    "op": (lambda m, x: mystery(x), {}, NotImplementedError, "weft_export_test.mystery.default: Weft has no such op"),
    "branch_on_data": (lambda m, x: x if x.sum() > 0 else -x, {}, RuntimeError, "cannot trace the model for inference"),
    "fixed_batch": (lambda m, x: x + torch.ones(4, 3), {}, ValueError, "fixes the size of the axis 'batch'"),
    "written_input": (lambda m, x: x.relu_(), {}, NotImplementedError, "writes to its input 'x'"),
    "unseen_write": (clamp_unseen, {}, NotImplementedError, "under no_grad, clamp_ writes"),
    "object": (lambda m, x: (x, object()), {}, RuntimeError, "got a object as 'output.1'"),
    "no_output": (lambda m, x: None, {}, RuntimeError, "no outputs"),
    "unknown_input": (None, {"dynamic_axes": {"y": {0: "n"}}}, ValueError, r"got 'y' .* \['x'\]"),
    "unknown_axis": (None, {"dynamic_axes": {"x": {2: "n"}}}, ValueError, "some of its 2 axes"),
    "unequal_axes": (None, {"dynamic_axes": {"x": {0: "n", 1: "n"}}}, ValueError, "got the size 3 for the axis 'n'"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_names_its_cause_and_keeps_the_old_file(tmp_path, case):
    forward, settings, kind, message = REFUSALS[case]
    (tmp_path / "model").write_text("old")
    with pytest.raises(kind, match=message):
        torch_weft.export(Lambda(forward), torch.randn(4, 3), tmp_path / "model", **settings)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("model", "old")]


def test_large_constants_are_told_apart_by_their_last_byte(tmp_path):
    tables = [torch.zeros(3, 1 << 20, dtype=torch.uint8) for _ in range(3)]
    tables[2][-1, -1] = 1
    model = Lambda(lambda _, x: [x @ table.float() for table in tables])
    torch_weft.export(model, torch.randn(2, 3), tmp_path / "model", dynamic_axes={}, training=False)
    stored = safetensors.torch.load_file(tmp_path / "model")
    assert sorted(int(tensor.sum()) for name, tensor in stored.items() if name.startswith("weft.constant")) == [0, 1]


def test_the_exporter_is_imported_on_first_use():
    script = "import sys, torch_weft; assert callable(torch_weft.export) and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
