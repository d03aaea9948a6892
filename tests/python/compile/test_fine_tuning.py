"""Attention with dropout and a head's cross-entropy never store their largest tensors, and give eager's results."""

import random

import pytest
import torch
import torch.nn.functional as F

from support import FULL, assert_close, weft
from torch_weft import _native
from torch_weft._compile import head_loss, program


def run(function, inputs):
    torch.manual_seed(1)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = function(*inputs)
    tangent = torch.randn(result.shape, dtype=result.dtype)
    return (result, *torch.autograd.grad(result, [x for x in inputs if x.requires_grad], tangent)), saved


@pytest.mark.parametrize("seed", range(40 if FULL else 6))
def test_attention_with_dropout(seed):
    rng = random.Random(seed)
    length, keys, groups = rng.randint(33, 70), rng.randint(33, 140), rng.choice([1, 2])
    inputs = [
        torch.randn(2, heads, size, 8, requires_grad=True) for heads, size in [(2, length), *[(groups, keys)] * 2]
    ]
    masks = [
        {},
        {"is_causal": True},
        {"attn_mask": torch.rand(length, keys) > 0.3},
        {"attn_mask": torch.randn(keys)[None]},
    ]
    settings = masks[seed % 4] | {
        "dropout_p": rng.choice([0.1, 0.5]),
        "enable_gqa": True,
        "scale": rng.choice([None, 0.2]),
    }

    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, **settings)

    (got, saved), (want, _) = run(weft(attend), inputs), run(attend, inputs)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert [x.dtype for x in saved if x.numel() >= 4 * length * keys] == [torch.bool]
    from torch_weft._compile.dropout_attention import attention_with_dropout

    by_definition, _ = run(lambda *operands: attention_with_dropout(*operands, **settings), inputs)
    torch.testing.assert_close(by_definition, want, rtol=1e-4, atol=1e-4)


LOSSES = {
    "flat": lambda logits, y: F.cross_entropy(logits.float().view(-1, 50), y.view(-1)),
    "shifted": lambda logits, y: F.cross_entropy(logits[..., :-1, :].contiguous().flatten(0, 1), y[:, 1:].flatten()),
    "summed": lambda logits, y: F.cross_entropy(
        logits.reshape(-1, 50), y.view(-1).abs() % 50, None, None, 3, reduction="sum"
    ),
    "all ignored": lambda logits, y: F.cross_entropy(logits.view(-1, 50), y.view(-1) * 0 - 100),
}
WHOLE = {
    "read again": lambda logits, y: LOSSES["flat"](logits, y) + logits.mean(),
    "smoothed": lambda logits, y: F.cross_entropy(logits.view(-1, 50), y.view(-1), label_smoothing=0.1),
    "fewer classes": lambda logits, y: F.cross_entropy(logits[..., :40].flatten(0, 1), y.view(-1).clamp(max=39)),
}


@pytest.mark.parametrize("trains_head", [False, True])
@pytest.mark.parametrize("name", [*LOSSES, *WHOLE])
def test_a_head_and_its_loss(name, trains_head, monkeypatch):
    monkeypatch.setattr(head_loss, "LOGITS_IN_A_BLOCK", 500)
    monkeypatch.setattr(head_loss, "FEWEST_ROWS", 4)

    def loss(x, weight, bias, y):
        return (LOSSES | WHOLE)[name](F.linear(x, weight, bias), y)

    compiled = weft(loss, dynamic=trains_head)
    for length in (13, 17)[: 1 + trains_head]:
        y = torch.randint(50, (3, length)).masked_fill(torch.rand(3, length) < 0.2, -100)
        head = [torch.randn(sizes, requires_grad=trains_head) for sizes in [(50, 8), (50,)]]
        inputs = [torch.randn(3, length, 8, requires_grad=True), *head, y]
        (got, saved), (want, _) = run(compiled, inputs), run(loss, inputs)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)
        assert (max(x.numel() for x in saved) < 3 * length * 40) == (name in LOSSES)


def test_a_target_out_of_range_raises(monkeypatch):
    monkeypatch.setattr(head_loss, "LOGITS_IN_A_BLOCK", 500)
    monkeypatch.setattr(head_loss, "FEWEST_ROWS", 4)
    with pytest.raises(_native.IndexError):
        weft(lambda x, w, y: F.cross_entropy(F.linear(x, w), y))(
            torch.ones(40, 8), torch.ones(50, 8), torch.full((40,), 50)
        )


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1), (3,)])
def test_an_unused_output_needs_no_tangent_in_memory(used, monkeypatch):
    def function(x):
        logits = x.sin() * torch.linspace(0, 1, 1024)
        return logits.logsumexp(1).mean(), logits, logits.argmax(1), x.cos().t()

    x, strides, run = torch.randn(1024, 1, requires_grad=True), [], program.Program.__call__

    def watching(self, args):
        strides.extend(each.stride() for each in args if getattr(each, "shape", None) == (1024, 1024))
        return run(self, args)

    def gradient(route):
        outputs = route(x)
        return torch.autograd.grad(sum(outputs[index].square().mean() for index in used), x)

    monkeypatch.setattr(program.Program, "__call__", watching)
    assert_close(gradient(weft(function)), gradient(function))
    assert ((0, 0) in strides) == (1 not in used)


def test_an_unused_output_under_compiled_autograd():
    def function(x):
        logits = x * torch.linspace(0, 1, 1024)
        return logits.square().mean(), logits

    x = torch.randn(1024, 1, requires_grad=True)
    loss = weft(function)(x)[0]
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="weft")):
        loss.backward()
    assert_close(x.grad, torch.autograd.grad(function(x)[0], x)[0])
