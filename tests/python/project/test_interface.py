"""The package's names, options, errors, random numbers and threads."""

import concurrent.futures
import os
import re
import subprocess
import sys
from importlib import metadata

import pytest
import torch
import torch.nn.functional as F

import torch_weft
from support import assert_close, check, conv_block, in_a_new_process, output_of, weft
from torch_weft import _native


def test_the_entry_point_needs_no_import():
    script = """
import sys, torch
assert "torch_weft" not in sys.modules
layer = torch.nn.Linear(2, 1)
kept = torch.compile(layer, backend="weft", options={"freeze": True})
kept(torch.ones(3, 2)).sum().backward()
with torch.no_grad():
    kept(torch.ones(3, 2))
print(layer.weight.grad.tolist(), sys.modules["torch_weft"].stats()["plans_built"])
"""
    assert output_of([sys.executable, "-c", script]) == "[[3.0, 3.0]] 3\n"


def test_public_names():
    assert {name for name in dir(torch_weft) if not name.startswith("_")} == {
        "check",
        "device",
        "empty_cache",
        "explain",
        "export",
        "load",
        "optimize",
        "reset_stats",
        "stats",
    }
    assert torch_weft.__version__ == metadata.version("torch-weft")


def test_counters():
    _native.empty_cache()
    run, x = weft(conv_block()), torch.randn(2, 8, 5, 5)
    for _ in range(3):
        run(x).sum().backward()
    counters = torch_weft.stats()
    assert (counters["plans_built"], counters["plan_hits"], counters["fallbacks"]) == (2, 4, 0)
    torch_weft.reset_stats()
    assert not any(torch_weft.stats()[name] for name in ("plans_built", "plan_hits", "layout_copies", "fallbacks"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"frozen": True}}, "unknown option 'frozen', expected 'freeze' or one of Inductor's"),
        ({"options": {"freeze": "no"}}, "got 'no' for the option 'freeze', expected True or False"),
        ({"mode": "fastest"}, "got mode='fastest', expected one of"),
    ],
)
def test_bad_options(settings, message):
    with pytest.raises(RuntimeError, match=message):
        weft(torch.sin, **settings)(torch.ones(2))


@pytest.mark.parametrize(
    "settings", [{"mode": "max-autotune"}, {"mode": "reduce-overhead"}, {"options": {"triton.cudagraphs": True}}]
)
def test_inductors_settings_are_taken(settings):
    x = torch.randn(5)
    assert_close(weft(lambda x: x.sin() + 1, **settings)(x), x.sin() + 1)
    assert torch_weft.stats()["plans_built"] + torch_weft.stats()["plan_hits"] == 1


def test_a_function_compiled_ahead_runs_in_another_process(tmp_path):
    if not hasattr(weft(torch.sin), "aot_compile"):
        pytest.skip("this PyTorch has aot_compile switched off")
    x, weight = torch.randn(3, 4), torch.randn(4, 4)
    compiled = torch.compile(lambda x, w: (x @ w).relu(), backend="weft", fullgraph=True).aot_compile(((x, weight), {}))
    assert_close(compiled(x, weight), (x @ weight).relu())
    compiled.save_compiled_function(str(tmp_path / "saved"))
    script = """
import sys, torch, torch_weft
with open(sys.argv[1], "rb") as file:
    loaded = torch.compiler.load_compiled_function(file)
print(loaded(torch.ones(3, 4), torch.ones(4, 4)).sum().item(), torch_weft.stats()["plans_built"])
"""
    assert output_of([sys.executable, "-c", script, tmp_path / "saved"]) == "48.0 1\n"


def test_a_bad_fallback_policy(monkeypatch):
    monkeypatch.setenv("WEFT_FALLBACK", "raise")
    with pytest.raises(RuntimeError, match="WEFT_FALLBACK is 'raise', expected 'warn' or 'error'"):
        weft(torch.sin)(torch.ones(2))


def test_bad_settings_that_are_read_once():
    script = """
import pytest
from torch_weft.__main__ import main
with pytest.raises(RuntimeError, match="WEFT_PLAN_CACHE_MB='1GB', expected a whole number"):
    torch_weft.stats()
print(main())
"""
    message = in_a_new_process(script, WEFT_PLAN_CACHE_MB="1GB", WEFT_DEVICES="gpu").splitlines()[-1]
    assert re.search("WEFT_DEVICES='gpu', expected .*cpu", message)


@pytest.mark.parametrize("index", [4, -1, 2**40])
def test_a_bad_index_raises_and_the_next_call_works(index):
    run, table = weft(F.embedding), torch.randn(4, 3, requires_grad=True)
    with pytest.raises(IndexError, match=f"embedding.*{index}"):
        run(torch.tensor([0, index]), table)
    assert_close(run(torch.tensor([0, 3]), table), table[[0, 3]])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, i: x.index_put_((i,), x[:2] * 2), "index_put: index 9 is out of range"),
        (lambda x, i: F.cross_entropy(x[:2], i), "nll_loss_forward: index 9 is out of range"),
        (lambda x, i: x.add_((i // (i - 9)).sum()), "integer division or remainder got a divisor of 0"),
    ],
)
def test_bad_data_raises_and_leaves_the_inputs_alone(function, message):
    run, x = weft(function), torch.randn(4, 3)
    before = x.clone()
    with pytest.raises((IndexError, RuntimeError), match=message):
        run(x, torch.tensor([1, 9]))
    assert torch.equal(x, before)
    check(function, x, torch.tensor([1, 2]), compiled=run)


@pytest.mark.parametrize(
    ("op", "bad", "good", "message"),
    [
        (lambda x, rows: x @ x[:rows], 3, 4, "(?i)reduction dim|cannot be multiplied|size"),
        (lambda x, dtype: x.to(dtype).softmax(0), torch.int64, torch.float64, "softmax: got input int64.*floating"),
        (lambda x, step: F.conv1d(x, x[None], dilation=step), 0, 1, "(?i)dilation"),
        (lambda x, n: x[:1, :1].repeat(n, n), 2**40, 2, "(?i)overflow"),
    ],
    ids=["shape", "dtype", "attribute", "overflow"],
)
def test_a_bad_argument_raises_and_the_next_call_works(op, bad, good, message):
    """Tracing finds some of these, and the engine the others."""
    run, x = weft(op, dynamic=False), torch.randn(4, 4)
    with pytest.raises(RuntimeError, match=message):
        run(x, bad)
    assert_close(run(x, good), op(x, good))


@pytest.mark.parametrize("size", [2**22, 2**40])
def test_too_large_a_size_raises_and_the_next_call_works(size):
    run = weft(lambda x, n: (x.expand(n, n) @ x.expand(n, n)).cumsum(0).sum(), dynamic=True)
    assert run(torch.ones(1), 2) == 12
    with pytest.raises(torch.OutOfMemoryError):
        run(torch.ones(1), size)
    assert run(torch.ones(1), 3) == 54


def test_too_large_an_output_raises():
    run = weft(lambda x, n: x.expand(n, n) + 1, dynamic=True)
    with pytest.raises(RuntimeError, match="allocate"):
        run(torch.ones(1), 2**24)
    assert run(torch.ones(1), 3).sum() == 18


def test_a_tensor_without_memory_raises():
    run, x = weft(lambda x: x + 1), torch.ones(4)
    run(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"no memory|not allocated"):
        run(x)


def test_dropout_follows_the_seed():
    run, x = weft(lambda x: (F.dropout(x, 0.5), F.dropout(x, 0.5))), torch.ones(4096, requires_grad=True)
    torch.manual_seed(3)
    first, second = run(x), run(x)
    assert not torch.equal(*first)
    assert not torch.equal(first[0], second[0])
    assert torch.equal(torch.autograd.grad(first[1].sum(), x)[0], first[1])
    torch.manual_seed(3)
    assert torch.equal(run(x)[0], first[0])


def test_other_graphs_leave_the_generator_alone():
    x = torch.randn(1, 2, 4, 8)
    state = torch.get_rng_state()
    weft(lambda x: F.dropout(F.scaled_dot_product_attention(x, x, x), training=False))(x)
    assert torch.equal(torch.get_rng_state(), state)


def test_pytorchs_threads_are_used():
    model, x = conv_block(32).eval(), torch.randn(4, 32, 24, 24)
    run, usual = weft(model), torch.get_num_threads()
    assert _native.uses_openmp()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert_close(run(x), model(x))
            threads = len(os.listdir("/proc/self/task"))
            assert torch.equal(run(x), run(x))
            assert len(os.listdir("/proc/self/task")) <= threads
    finally:
        torch.set_num_threads(usual)


def test_calls_from_several_threads():
    model, batches = conv_block().eval(), torch.randn(16, 2, 8, 12, 12)
    run = weft(model, options={"freeze": True})

    def call(x):
        with torch.no_grad():
            inferred = run(x)
        return inferred, torch.autograd.grad(run(x).sum(), model[0].weight)

    want = [call(x) for x in batches]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(call, batches)), want)


@pytest.mark.parametrize("name", ["libweft.so", "libweft_private.so"])
def test_another_engine_on_the_library_path_is_not_loaded(tmp_path, name):
    subprocess.run(["c++", "-shared", "-x", "c++", "/dev/null", "-o", tmp_path / name], check=True)
    script = "import torch_weft; print(open('/proc/self/maps').read())"
    assert str(tmp_path) not in output_of([sys.executable, "-c", script], LD_LIBRARY_PATH=str(tmp_path))
