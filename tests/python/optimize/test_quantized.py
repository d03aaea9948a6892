"""Quantised weights: Weft's own, and torchao's."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_weft
from support import assert_close, weft
from support.optimized import refusals, twin
from torch_weft import _native

pytestmark = pytest.mark.usefixtures("no_grad")


def error_of(got, want):
    return float((got.float() - want.float()).norm() / want.float().norm())


class Tied(nn.Module):
    def __init__(self, words=75, width=50):
        super().__init__()
        self.table, self.inner, self.head = nn.Embedding(words, width), nn.Linear(width, width), nn.Linear(width, words)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.inner(self.table(ids) + self.table.weight[ids - 1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("quantize", "bound"), [("int8", 0.015), ("int4", 0.1)])
def test_every_route_reads_the_same_codes(quantize, bound, dtype):
    plain, ids = Tied().to(dtype), torch.randint(75, (3, 7))
    model = twin(plain, quantize=quantize)
    got = model(ids)
    assert got.dtype == dtype and error_of(got, plain(ids)) < bound and not refusals(model)
    assert model.head.weight is model.table.weight and model.table.weight.bits == 8
    with torch.inference_mode():
        assert error_of(model(ids), got) == 0
    for route in (weft(model), copy.copy(model).forward):
        assert error_of(route(ids), got) < 0.01
    plain.load_state_dict(model.state_dict())
    assert error_of(plain(ids), got) < 0.012
    with pytest.raises(IndexError, match="index 75 is out of range"):
        model(torch.tensor([75]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("quantize", "bound"), [("int8", 0.015), ("int4", 0.1)])
@pytest.mark.parametrize(
    ("kind", "stride", "sizes", "layout"),
    [
        (nn.Conv1d, 1, (2, 35, 9), torch.contiguous_format),
        (nn.Conv2d, 1, (35, 4, 5), torch.contiguous_format),
        (nn.Conv2d, (2, 3), (3, 35, 7, 8), torch.contiguous_format),
        (nn.Conv2d, 2, (3, 35, 7, 8), torch.channels_last),
        (nn.Conv3d, 1, (2, 35, 2, 3, 4), torch.channels_last_3d),
    ],
)
def test_pointwise_convolutions(kind, stride, sizes, layout, quantize, bound, dtype, tmp_path):
    plain = nn.Sequential(kind(35, 20, 1, stride), nn.Tanh(), kind(20, 20, 3, padding=1)).to(dtype)
    x = torch.randn(sizes, dtype=dtype).contiguous(memory_format=layout)
    model = twin(plain, quantize=quantize)
    got = model(x)
    assert model[0].weight.shape == plain[0].weight.shape and model[0].weight.bits == int(quantize[3])
    assert type(model[2].weight) is nn.Parameter and not refusals(model)
    assert error_of(got, plain(x)) < bound
    # Eager's Conv3d keeps the format only where it picks oneDNN, which depends on the processor.
    assert model[0](x).is_contiguous(memory_format=layout)
    assert "x int8" in {step.precision[5:] for step in torch_weft.explain(model, x, html=tmp_path / "page").steps}
    torch_weft.export(model, x, tmp_path / "file", dynamic_axes={}, training=False)
    for route in (weft(model), torch_weft.load(tmp_path / "file"), lambda x: model[2](model[0].forward(x).tanh())):
        assert error_of(route(x), got) < 0.01
    plain.load_state_dict(model.state_dict())
    assert error_of(plain(x), got) < 0.012
    with pytest.raises((RuntimeError, ValueError), match="34"):
        model(x.narrow(-1 - len(model[0].kernel_size), 0, 34))


def test_the_floats_are_let_go():
    model = nn.Linear(64, 64)
    weight = weakref.ref(model.weight)
    torch_weft.optimize(model, quantize="int4")
    gc.collect()
    assert weight() is None and model.weight.codes.nbytes + model.weight.scales.nbytes == 64 * 64 * 4.5 / 8


def test_a_mapped_checkpoint_keeps_its_values(tmp_path):
    torch.save({"weight": torch.randn(256, 256)}, tmp_path / "file")
    for change in (0, 1):
        held = torch.load(tmp_path / "file", mmap=True)["weight"]
        if change:
            held[100] += 1
        model, before = nn.Linear(256, 256), held.clone()
        model.weight = nn.Parameter(held)
        torch_weft.optimize(model, quantize="int8")
        assert held.equal(before)


def test_new_weights_are_quantised_and_other_writes_refused():
    model, other, x = twin(nn.Linear(40, 20), quantize="int8"), nn.Linear(40, 20), torch.randn(3, 40)
    model(x)
    model.load_state_dict(other.state_dict())
    assert error_of(model(x), other(x)) < 0.02
    assert error_of(model.bfloat16()(x.bfloat16()), other(x)) < 0.02
    with pytest.raises(NotImplementedError, match="writes to a quantised weight"):
        model.weight.mul_(2)
    with pytest.raises(ValueError, match="got a model in 8 bits"):
        torch_weft.optimize(model, quantize="int4")


def test_gradients_pass_through():
    model, x = twin(nn.Sequential(nn.Linear(40, 20)), quantize="int4"), torch.randn(3, 40, requires_grad=True)
    with torch.enable_grad():
        model(x).sum().backward()
    assert_close(x.grad, model.state_dict()["0.weight"].sum(0).expand(3, 40))


def test_four_bits_round_better_than_by_the_extreme_alone():
    layer = nn.Linear(256, 64)
    blocks = layer.weight.normal_().view(-1, 32).clone()
    step = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    ours = twin(layer, quantize="int4").state_dict()["weight"].view(-1, 32)
    assert error_of(ours, blocks) < 0.96 * error_of((blocks / step).round().clamp(-8, 7) * step, blocks)


def torchao_configs():
    from torchao import quantization as Q
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    return {
        "int8": Q.Int8WeightOnlyConfig(),
        "dynamic int8": Q.Int8DynamicActivationInt8WeightConfig(),
        "intx": Q.IntxWeightOnlyConfig(torch.int4, Q.PerGroup(32)),
        "asymmetric intx": Q.IntxWeightOnlyConfig(torch.int4, Q.PerGroup(64), Q.MappingType.ASYMMETRIC),
        "packed int4": PrototypeInt4WeightOnlyConfig(group_size=32),
    }


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", ["int8", "dynamic int8", "intx", "asymmetric intx", "packed int4"])
def test_torchao_lands_on_the_same_kernels(name, freeze):
    torchao = pytest.importorskip("torchao")
    model, x = nn.Sequential(nn.Linear(128, 112)), torch.randn(5, 128)
    torchao.quantization.quantize_(model, torchao_configs()[name])
    torch_weft.empty_cache()
    _native.start_coverage()
    assert_close(twin(model, freeze=freeze)(x), model(x))
    assert any(key.startswith("quantized_matmul: panels") for key in _native.coverage())


def test_torchao_on_the_device(device):
    torchao = pytest.importorskip("torchao")
    model, x = nn.Sequential(nn.Linear(128, 112)), torch.randn(5, 128)
    torchao.quantization.quantize_(model, torchao_configs()["packed int4"])
    want = model(x)
    assert_close(model.to(torch_weft.device())(x.to(device)).cpu(), want)


def test_explain_and_check_say_what_quantising_did(capsys):
    plain, x = nn.Sequential(nn.Linear(64, 32), nn.ReLU()), torch.randn(8, 64)
    model = twin(plain, quantize="int4")
    found = torch_weft.check(model, x)
    assert found and "Quantised to int4: 1 weight, off by" in capsys.readouterr().out
    floats = model[0].weight.dequantized()
    assert found.quantization.weights == {"0.weight": (4, pytest.approx(error_of(floats, plain[0].weight)))}
    exact = F.linear(x, floats, model[0].bias).relu()
    assert list(found.quantization.outputs.values()) == [pytest.approx(error_of(model(x), exact), rel=0.01)]
    assert [step.precision for step in torch_weft.explain(model, x).steps] == ["int4 x int8"]
    assert "int4 x int8" in capsys.readouterr().out
    assert {step.precision for step in torch_weft.explain(plain, x).steps} - {""} == {"float32"}
