"""torch.compile on PyTorch's own CUDA tensors. Without a GPU, only what needs none of their memory is tested."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from support import in_a_new_process
from torch_weft import _native
from torch_weft._compile.cuda import unify_attention
from torch_weft._compile.draws import separate_draws
from torch_weft._compile.dropout_attention import attention_with_dropout, tile_dropout_attention
from torch_weft._compile.lowering import Want, lower
from torch_weft._compile.schedule import Schedule
from torch_weft._nodes import DRAW, aten, results

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
ENGINES = [
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
]


@pytest.fixture
def cuda_is_named(monkeypatch):
    monkeypatch.setattr(_native, "is_cuda_named", lambda: True)


def traced_on_cuda(function, *shapes, dtype=torch.bfloat16):
    with FakeTensorMode():
        return make_fx(lambda *tensors: function(*tensors), tracing_mode="fake")(
            *(torch.empty(shape, dtype=dtype, device="cuda:0") for shape in shapes)
        )


def flash(g, q, k, v, _, dropout=0.0):
    out, sums, *places, seed, offset, _ = aten._scaled_dot_product_flash_attention(q, k, v, dropout, True, scale=0.3)
    backward = aten._scaled_dot_product_flash_attention_backward
    return out, *backward(g, q, k, v, out, aten.alias(sums), *places, dropout, True, seed, offset, scale=0.3)


def efficient(g, q, k, v, mask, wants_mask_gradient=False):
    out, sums, seed, offset = aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, scale=0.3)
    wanted = [True, True, True, wants_mask_gradient]
    backward = aten._scaled_dot_product_efficient_attention_backward
    return out, *backward(g, q, k, v, mask, out, sums, seed, offset, 0.0, wanted, scale=0.3)[:3]


def cudnn(g, q, k, v, mask):
    out, sums, *places, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(q, k, v, mask, True, scale=0.3)
    backward = aten._scaled_dot_product_cudnn_attention_backward
    return out, *backward(g, q, k, v, out, sums, seed, offset, mask, *places, 0.0, False, scale=0.3)


def shapes(keys=5, width=8, queries=5):
    return *[(2, 3, queries, width)] * 2, *[(2, 3, keys, width)] * 2, (2, 3, queries, keys)


def attention_ops(module):
    return [node.target for node in module.graph.nodes if "attention" in str(node.target)]


@pytest.mark.parametrize(("devices", "is_named"), [("", False), ("opencl,cpu", False), ("cpu, cuda", True)])
def test_cuda_is_taken_only_when_named(devices, is_named):
    script = "print(torch_weft._native.is_cuda_named())"
    assert in_a_new_process(script, WEFT_DEVICES=devices).strip() == str(is_named)


def test_cuda_tensors_are_otherwise_left_to_pytorch(monkeypatch):
    monkeypatch.setattr(_native, "is_cuda_named", lambda: False)
    module = traced_on_cuda(flash, *shapes())
    unify_attention(module.graph)
    assert not set(attention_ops(module)) & set(ENGINES)
    assert set(Schedule(traced_on_cuda(torch.sin, (3,)).graph).obstacles.values()) == {"a tensor is on cuda:0"}


@pytest.mark.parametrize("function", [flash, efficient, cudnn])
def test_attention_becomes_the_engines(cuda_is_named, function):
    module = traced_on_cuda(function, *shapes())
    unify_attention(module.graph)
    module.graph.lint()
    assert attention_ops(module) == ENGINES
    schedule = Schedule(module.graph)
    assert not schedule.obstacles
    assert [schedule.device_of[stage] for stage in schedule.stages] == [torch.device("cuda:0")]

    module.recompile()
    g, q, k, v, mask = (torch.randn(shape) for shape in shapes())
    got = module(g, q, k, v, mask)
    inputs = [tensor.requires_grad_() for tensor in (q, k, v)]
    options = {"is_causal": True} if function is flash else {"attn_mask": mask}
    out = torch.nn.functional.scaled_dot_product_attention(*inputs, scale=0.3, **options)
    torch.testing.assert_close(tuple(got), (out, *torch.autograd.grad(out, inputs, g)))


@pytest.mark.parametrize(
    ("function", "keys"),
    [
        pytest.param(lambda *tensors: flash(*tensors, dropout=0.1), 5, id="dropout"),
        pytest.param(flash, 7, id="shifted causal mask"),
        pytest.param(lambda *tensors: efficient(*tensors, wants_mask_gradient=True), 5, id="mask's gradient"),
        pytest.param(lambda *tensors: aten._scaled_dot_product_flash_attention(*tensors[1:4])[1], 5, id="log-sum-exp"),
    ],
)
def test_other_attention_stays_pytorchs(cuda_is_named, function, keys):
    module = traced_on_cuda(function, *shapes(keys))
    before = str(module.graph)
    unify_attention(module.graph)
    assert str(module.graph) == before


@pytest.mark.parametrize(
    ("function", "sizes", "dtype"),
    [
        pytest.param(efficient, shapes(), torch.float32, id="float32"),
        pytest.param(efficient, shapes(width=12), torch.float16, id="odd heads"),
        pytest.param(flash, shapes(width=192), torch.bfloat16, id="too wide for gradients"),
        pytest.param(cudnn, shapes(keys=1), torch.bfloat16, id="one key"),
        pytest.param(flash, shapes(keys=8192, queries=8192), torch.bfloat16, id="too long for gradients"),
        pytest.param(lambda *tensors: flash(*tensors, dropout=0.1), shapes(), torch.bfloat16, id="dropout"),
    ],
)
def test_what_cudnn_would_refuse_is_pytorchs_and_no_fallback(cuda_is_named, function, sizes, dtype):
    module = traced_on_cuda(function, *sizes, dtype=dtype)
    before = attention_ops(module)
    unify_attention(module.graph)
    assert attention_ops(module) == before
    assert lower(module, [Want()] * len(results(module.graph))).fallbacks == []


def test_wide_and_long_attention_is_the_engines_without_gradients(cuda_is_named):
    def infer(_, q, k, v, __):
        return aten._scaled_dot_product_flash_attention(q, k, v)[0]

    module = traced_on_cuda(infer, *shapes(keys=8192, width=192, queries=8192))
    unify_attention(module.graph)
    assert attention_ops(module) == ENGINES[:1]


@pytest.mark.parametrize(
    ("dtype", "shape", "is_taken"),
    [
        (torch.bfloat16, (8, 12, 128, 64), True),
        (torch.float32, (8, 12, 128, 64), False),
        (torch.bfloat16, (8, 12, 128, 20), False),
        (torch.bfloat16, (8, 12, 1024, 64), False),
    ],
)
def test_dropout_is_the_engines_where_cudnn_takes_it(cuda_is_named, dtype, shape, is_taken):
    targets = []

    def backend(module, _):
        tile_dropout_attention(module)
        targets.extend(node.target for node in module.graph.nodes)
        return lambda q: (q,)

    attend = torch.compile(lambda q: F.scaled_dot_product_attention(q, q, q, None, 0.1), backend=backend, dynamic=False)
    with FakeTensorMode():
        attend(torch.empty(shape, dtype=dtype, device="cuda:0"))
    assert (attention_with_dropout in targets) == is_taken


def test_only_the_draw_of_dropouts_mask_is_left_to_pytorch(cuda_is_named):
    def attend(_, q, k, v, mask):
        return attention_with_dropout(q, k, v, mask > 0, 0.1)

    module = traced_on_cuda(torch.func.functionalize(attend), *shapes())
    separate_draws(module.graph)
    schedule = Schedule(module.graph)
    assert all(node.meta[DRAW] for node in schedule.obstacles)
    _, in_engine = schedule.stages.values()
    assert torch.ops.weft.dropout_attention.default in [node.target for node in in_engine]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA GPU")
def test_a_missing_gpu_is_explained():
    script = """
try:
    torch_weft._native.Segment(torch_weft._native.Graph(), [], [], print, cuda_index=0)
except RuntimeError as error:
    print(error)
"""
    assert "WEFT_DEVICES names cuda, but GPU 0 cannot be used: " in in_a_new_process(script, WEFT_DEVICES="cuda")


@needs_gpu
def test_on_a_gpu():
    script = """
import copy, pytest
from torch import nn

def compiled(function):
    return torch.compile(function, backend="weft", fullgraph=True)

def gradients(model, x):
    model.zero_grad()
    model(x).float().square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]

torch.backends.cudnn.allow_tf32 = False
convolutions = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3))
transformer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
for model, shape in ((convolutions, (4, 8, 12, 12)), (transformer, (4, 32, 64))):
    eager = model.cuda()
    model = compiled(copy.deepcopy(eager))
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(6):
                x = torch.randn(shape, device="cuda")
                torch.testing.assert_close(gradients(model, x), gradients(eager, x), rtol=1e-4, atol=1e-4)

def norms(x, weight, mean, variance):
    y = nn.functional.batch_norm(x, mean, variance, weight, weight, training=True)
    return torch.batch_norm(y + x, weight, weight, mean, variance, True, 0.1, 1e-5, True)

x, weight, statistics = torch.randn(4, 8, 5, 5), torch.randn(8), torch.ones(8, 2)
on_gpu = statistics.cuda()
got = compiled(norms)(x.cuda(), weight.cuda(), on_gpu[:, 0], torch.ones(8, device="cuda"))
torch.testing.assert_close(got.cpu(), norms(x, weight, statistics[:, 0], torch.ones(8)))
torch.testing.assert_close(on_gpu.cpu(), statistics)

def attend(q, mask, p):
    return nn.functional.scaled_dot_product_attention(q, q, q, mask, p)

q = torch.randn(2, 4, 64, 32, device="cuda", requires_grad=True)
mask = torch.ones(64, 64, dtype=torch.bool, device="cuda").tril()
for x, tolerance in ((q, 1e-4), (q.bfloat16(), 0.1)):
    outs = [function(x, mask, 0.0) for function in (compiled(attend), attend)]
    got, wanted = ((out, *torch.autograd.grad(out.sum(), x)) for out in outs)
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance)
    # The first query has one key, whose weight is dropped or doubled.
    first = compiled(attend)(x, mask, 0.5)[:, :, 0]
    torch.testing.assert_close(first, torch.where(first == 0, 0, 2 * x[:, :, 0]), rtol=tolerance, atol=tolerance)
    assert torch.autograd.grad(first.sum(), x)[0].isfinite().all()

product, a = compiled(lambda a: a @ a), torch.randn(512, 512, device="cuda")
exact = product(a)
torch.backends.cuda.matmul.allow_tf32 = True
assert not torch.equal(product(a), exact)
torch.backends.cuda.matmul.allow_tf32 = False
assert torch.equal(product(a), exact)

dropout, draws = compiled(lambda a: nn.functional.dropout(a)), []
for _ in range(2):
    torch.manual_seed(1)
    draws += [dropout(a), dropout(a)]
assert torch.equal(draws[0], draws[2]) and not torch.equal(draws[0], draws[1])

pick = compiled(lambda a, index: a.index_select(0, index))
pick(a, torch.tensor([512, 0], device="cuda"))
torch.cuda.synchronize()
with pytest.raises(IndexError, match="512"):
    product(a)
with pytest.raises(torch.OutOfMemoryError):
    compiled(lambda column: (column @ column.T).cumsum(0).sum())(torch.ones(2**20, 8, device="cuda"))
assert torch.equal(product(a), exact)
"""
    in_a_new_process(script, WEFT_DEVICES="cuda", WEFT_FALLBACK="error")
