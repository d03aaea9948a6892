"""Models on the weft device. The last test runs the others again with that device on OpenCL."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers as T
from torch import nn

import torch_weft
from support import FULL, assert_close, in_a_new_process, output_of, weft
from support.optimized import Lambda, refusals, traces, twin
from torch_weft._optimize import variant
from torch_weft._optimize.devices import attention_on_any_device
from torch_weft._optimize.graph import dense_meta
from torch_weft._optimize.simplify import ATTENTION
from torch_weft._optimize.templates import make_template


def llama():
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 8}
    config = T.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2)
    return T.LlamaForCausalLM(config).eval()


def answer(model, ids, count=5):
    settings = {"min_new_tokens": count, "max_new_tokens": count, "output_logits": True, "pad_token_id": 0}
    return model.generate(ids.to(model.device), return_dict_in_generate=True, **settings)


def error_of(got, want):
    return (got.cpu() - want).norm() / want.norm()


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_generation_agrees_with_the_cpu(device, quantize):
    plain = llama()
    on_cpu = twin(plain, quantize=quantize) if quantize else plain
    model = twin(plain.to(device) if quantize else copy.deepcopy(plain).to(device), freeze=True, quantize=quantize)
    for length in (9, 19):
        ids = torch.randint(3, 96, (1, length))
        got, want = answer(model, ids), answer(on_cpu, ids)
        assert got.sequences.device == model.device and got.sequences.cpu().equal(want.sequences)
        # An activation may round the other way.
        assert error_of(torch.cat(got.logits), torch.cat(want.logits)) < (0.01 if quantize else 1e-5)
    assert not refusals(model) and traces(model) == 2
    assert model.lm_head.weight.device == model.device
    assert not quantize or model.lm_head.weight.codes.device == model.device


@pytest.mark.usefixtures("no_grad")
def test_a_cache_grows_in_place_with_one_plan(device):
    plain, ids = llama(), torch.randint(3, 96, (1, 14))
    model, there = twin(copy.deepcopy(plain).to(device)), ids.to(device)
    cache = model(there[:, :9]).past_key_values
    tokens, logits, addresses = [there[:, at : at + 1].clone() for at in range(9, 14)], [], set()
    for token in tokens:
        if token is tokens[2]:
            torch_weft.reset_stats()
        logits.append(model(token, past_key_values=cache).logits)
        addresses.add(cache.layers[0].keys.data_ptr())
    assert len(addresses) == 1 and torch_weft.stats()["plans_built"] == torch_weft.stats()["layout_copies"] == 0
    assert_close(torch.cat(logits, 1).cpu(), plain(ids).logits[:, 9:])


@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_model_moves_after_it_has_run(device, quantize):
    model, x = twin(nn.Sequential(nn.Linear(40, 20)), freeze=True, quantize=quantize), torch.randn(3, 40)
    want = model(x)
    got = model.to(device)(x.to(device))
    assert got.is_weft and (not quantize or model[0].weight.codes.is_weft)
    assert_close(got.cpu(), want)
    assert_close(model[0].forward(x.to(device)).cpu(), want)
    with pytest.raises(RuntimeError, match="device"):
        model(x)
    model.load_state_dict({name: 2 * value for name, value in model.state_dict().items()})
    assert error_of(model(x.to(device)), 2 * want) < 0.02
    assert error_of(model.cpu()(x), 2 * want) < 0.02 and not refusals(model)


MIXED = {
    "positions": (lambda x: x + torch.arange(x.shape[1]).to(x.device) * torch.tensor(0.5), None),
    "a constant": (lambda x: x * torch.tensor([1.0, 2.0, 3.0], device=x.device), None),
    "a branch on the device": (lambda x: x + 1 if x.device.type == "weft" and not (x * 2).is_cpu else x, None),
    "a result on the CPU": (lambda x: (x + 1, x.cpu() * 2), "it computes on cpu and weft:0"),
}


@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize("name", MIXED)
def test_work_on_the_cpu_beside_the_device(device, name):
    (function, refusal), x = MIXED[name], torch.randn(2, 3).to(device)
    model = twin(Lambda(function))
    assert_close(model(x), function(x))
    assert refusals(model) == ([refusal] if refusal else [])


@pytest.mark.usefixtures("no_grad")
def test_the_devices_autocast_gets_a_trace_of_its_own(device):
    model, x = twin(nn.Linear(40, 20).to(device)), torch.randn(3, 40).to(device)
    want = model(x)
    with torch.autocast("weft", torch.bfloat16):
        got = model(x)
    assert got.dtype == torch.bfloat16 and error_of(got.float(), want.cpu()) < 0.02 and traces(model) == 2


@pytest.mark.usefixtures("no_grad")
def test_the_graph_that_nvidias_libraries_get(device, monkeypatch):
    monkeypatch.setattr(variant, "has_libraries", lambda _: True)
    plain = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16, bias=False))
    plain.append(Lambda(lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True)))
    model = twin(copy.deepcopy(plain).to(device))
    for length in (9, 11):
        x = torch.randn(length, 16)
        assert_close(model(x.to(device)).cpu(), plain(x))
    assert not refusals(model)


def test_attention_on_cuda_is_traced_as_the_engines_op(monkeypatch):
    monkeypatch.setattr(torch_weft._native, "is_cuda_named", lambda: True)
    metas = [dense_meta(torch.bfloat16, (1, heads, 5, 8), (0, 1, 2, 3), "cuda:0") for heads in (4, 2, 2)]
    template = make_template(lambda fakes, _: attention_on_any_device(*fakes, enable_gqa=True), metas, [])
    assert template.steps[0].op == ATTENTION and template.steps[1].meta.device == "cuda:0"


@pytest.mark.parametrize("mask", ["causal", "bool"])
def test_attention_with_dropout_matches_the_uncompiled_program(device, mask):
    inputs = [torch.randn(2, heads, size, 8).to(device).requires_grad_() for heads, size in [(2, 37), (1, 70), (1, 70)]]
    settings = {"is_causal": True} if mask == "causal" else {"attn_mask": (torch.rand(37, 70) > 0.3).to(device)}
    tangent = torch.randn(2, 2, 37, 8).to(device)

    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, dropout_p=0.3, enable_gqa=True, **settings)

    def run(function):
        torch.manual_seed(1)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            result = function(*inputs)
        return (result, *torch.autograd.grad(result, inputs, tangent)), saved

    (got, saved), (want, _) = run(weft(attend)), run(attend)
    assert_close([x.cpu() for x in got], [x.cpu() for x in want])
    assert [x.dtype for x in saved if x.numel() >= 4 * 37 * 70] == [torch.bool]
    assert torch_weft.stats()["fallbacks"] == 0


def test_the_same_on_opencl():
    listing = "print(torch_weft._native.offered_devices()[0][0])"
    if in_a_new_process(listing, WEFT_DEVICES="opencl,cpu") != "opencl\n":
        pytest.skip("there is no OpenCL device")
    chosen = "not on_opencl" if FULL else "(agrees and int4) or (dropout and bool)"
    # PoCL has a cache of its own, and compiles a kernel a second time to give Weft's a binary.
    output_of([sys.executable, "-m", "pytest", __file__, "-k", chosen], WEFT_DEVICES="opencl", WEFT_KERNEL_CACHE_MB="0")
