import copy
import html.parser
import inspect
import itertools
import random
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_weft
from support import conv_block, weft
from torch_weft._inspection import peak

HOSTILE = "</title></style><script>alert(1)</script><img src=x onerror='\"&amp;\x1b[2J\u202e"


@pytest.fixture(autouse=True)
def known_peak(monkeypatch, tmp_path):
    monkeypatch.setattr(peak, "measure", lambda device: peak.Peak(1e11, [(2**19, 1e11)]))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def only(steps, kind):
    (step,) = [step for step in steps if step.kind == kind]
    return step


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = conv_block()
        self.register_buffer("calls", torch.zeros(()))
        self.last = None

    def forward(self, x):
        self.calls = self.calls + 1
        self.last = self.block(x)
        return nn.functional.dropout(self.last, 0.5)


def test_training_shows_both_passes_and_leaves_no_trace(capsys):
    model, x = Net(), torch.randn(2, 8, 6, 6)
    model.block[0].weight.grad = gradient = torch.ones(8, 8, 3, 3)
    pending = model(x).sum()
    last, state, states = model.last, copy.deepcopy(model.state_dict()), (torch.get_rng_state(), random.getstate())
    explanation = torch_weft.explain(model, x)

    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.last is last and model.block[1].weight.grad is None
    assert model.block[0].weight.grad is gradient and (gradient == 1).all()
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    pending.backward()

    forward, backward = explanation.graphs
    assert backward.is_backward and not forward.is_backward
    convolution = only(forward.steps, "kernel")
    assert convolution.ops[0] == "convolution" and convolution.flops == 2 * x.numel() * 8 * 9
    assert "float32[2, 8, 6, 6] channels_last" in convolution.results and convolution.memory >= x.nbytes
    for step in (convolution, only(backward.steps, "kernel")):
        source = step.sources[0]
        assert (source.file, source.line, source.module) == (__file__, line_of(Net, "self.block(x)"), "block.0")
    (rectifier,) = [step for step in forward.steps if "relu" in step.ops]
    assert forward.steps.index(convolution) in rectifier.after
    steps = explanation.steps
    assert all(a.start + a.seconds <= b.start + 1e-12 for a, b in itertools.pairwise(steps))
    assert steps[0].start > 0 and steps[-1].start + steps[-1].seconds <= explanation.seconds
    printed = capsys.readouterr().out
    assert "Graph 2, backward" in printed and str(explanation.path) in printed


def troubled(x, y):
    product = x.t().reshape(4, 6) @ y
    factors = torch.linalg.ldl_factor_ex(product)
    torch._dynamo.graph_break()
    return factors[0] + 1


def test_copies_fallbacks_and_breaks_have_reasons_and_lines(capsys, tmp_path):
    for _ in range(2):  # the second time Dynamo traces nothing
        explanation = torch_weft.explain(troubled, torch.rand(4, 6), y=torch.rand(6, 4), html=tmp_path / "plan.html")
        copied, fallback = only(explanation.steps, "layout copy"), only(explanation.steps, "fall-back")
        (graph_break,) = explanation.graph_breaks
        assert "reshape" in copied.reason and copied.sources[0].line == line_of(troubled, "reshape")
        assert (fallback.ops, fallback.reason) == (("linalg_ldl_factor_ex",), "Weft has no such op")
        assert fallback.sources[0].code == "factors = torch.linalg.ldl_factor_ex(product)"
        assert "mm" in explanation.steps[fallback.after[-1]].ops
        assert "graph_break" in graph_break.reason and graph_break.source.line == line_of(troubled, "graph_break")
        for text in (capsys.readouterr().out, Page(tmp_path / "plan.html").text):
            assert copied.reason in text and fallback.sources[0].code in text and graph_break.reason in text


def test_names_stay_text(capsys):
    def forward(self, x):
        return next(iter(self.children()))(x).relu()  # </code><script>alert(2)</script>

    model = type(HOSTILE, (nn.Module,), {"forward": forward})()
    model.add_module(HOSTILE, nn.Linear(3, 3))
    with torch.no_grad():
        page = Page(torch_weft.explain(model, torch.ones(2, 3)).path)
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert not any(name.startswith("on") or name == "src" for name, _ in page.attributes)
    identifiers = {f"#{value}" for name, value in page.attributes if name == "id"}
    assert identifiers and {value for name, value in page.attributes if name == "href"} <= identifiers
    assert page.text.count("<script>alert(1)</script>") >= 2 and "<script>alert(2)</script>" in page.text
    assert not re.search("[\x1b\u202e]|url\\(|@import", page.text + capsys.readouterr().out)


def test_a_compiled_model_keeps_its_options_and_a_closure_its_state():
    block, x = conv_block().eval(), torch.randn(1, 8, 6, 6)
    with torch.no_grad():
        steps = torch_weft.explain(weft(block, options={"freeze": True}), x).steps
    assert [step.kind for step in steps] == ["kernel"] and steps[0].ops[-1] == "relu"

    total, before = torch.zeros(()), x.clone()
    torch_weft.explain(lambda x: total.add_(x.mul_(2).sum()), x)
    assert total == 0 and torch.equal(x, before)


def test_on_the_device(device):
    model, x = Net().to(device), torch.randn(2, 8, 6, 6, device=device)
    state = torch.weft.get_rng_state()
    explanation = torch_weft.explain(model, x)
    assert torch.equal(torch.weft.get_rng_state(), state) and model.block[1].num_batches_tracked == 0
    for graph in explanation.graphs:
        kernels = [step for step in graph.steps if step.flops]
        assert kernels and all((step.device, step.sources[0].module) == (device, "block.0") for step in kernels)
    assert [graph.is_backward for graph in explanation.graphs] == [False, True]


def test_a_fallback_on_the_device(device, allow_fallbacks):
    with pytest.warns(UserWarning, match="linalg_eig"):
        steps = torch_weft.explain(lambda x: torch.linalg.eig(x * 2), torch.rand(3, 3, device=device)).steps
    assert only(steps, "fall-back").ops == ("linalg_eig",)


def test_no_graph_is_said(capsys):
    assert not torch_weft.explain(lambda x: x, torch.ones(2)).steps
    assert "Weft ran no graph" in capsys.readouterr().out


def test_bad_input_is_refused(tmp_path):
    with pytest.raises(TypeError, match="got a Tensor as the model"):
        torch_weft.explain(torch.ones(2))
    with pytest.raises(FileNotFoundError, match="expected a file in a folder that exists"):
        torch_weft.explain(torch.relu, torch.ones(2), html=tmp_path / "missing" / "plan.html")
    with pytest.raises(ValueError, match="LazyLinear that has no parameters yet"):
        torch_weft.explain(nn.LazyLinear(2), torch.ones(2))
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(3, 3))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch_weft.explain(model, torch.randn(4, 2))
    assert model[0].num_batches_tracked == 0 and not model[0].running_mean.any()


def test_a_lookup_counts_only_the_rows_that_it_touches():
    model, rows = nn.Embedding(10_000, 16), torch.arange(8)
    forward, backward = torch_weft.explain(model, rows).graphs
    looked_up = 8 * 16 * 4
    assert only(forward.steps, "kernel").bytes == 2 * looked_up + rows.nbytes
    assert only(backward.steps, "kernel").bytes <= 3 * looked_up + rows.nbytes


def test_the_peak_is_measured(monkeypatch):
    monkeypatch.undo()
    measured = peak.measure(torch.device("cpu"))
    assert measured.share(2, measured.flops, 0) == (0.5, "arithmetic")
    size, rate = measured.bandwidths[-1]
    assert measured.share(4 * size / rate, 0, size) == (pytest.approx(0.25), "memory")


def test_steps_show_in_the_profiler():
    run, x = weft(lambda x: (x @ x).relu()), torch.randn(64, 64, requires_grad=True)
    run(x).sum().backward()
    with torch.profiler.profile() as profile:
        with torch.profiler.record_function("forward"):
            y = run(x)
        y.sum().backward()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    first, *rest = [event for event in events if event.name.startswith("weft::")]
    (forward,) = [event.time_range for event in events if event.name == "forward"]
    assert first.name == "weft::mm+relu"
    assert forward.start < first.time_range.start < first.time_range.end < forward.end
    assert sum("mm" in event.name and event.time_range.start > forward.end for event in rest) == 2


def test_an_error_in_a_fused_loop_names_its_op_and_ends_its_event():
    run, x = weft(lambda x, y: (x % y).abs() + 1), torch.ones(4, dtype=torch.int64)
    run(x, x + 1)
    with torch.profiler.profile() as profile, pytest.raises(RuntimeError, match=r"^remainder\.Tensor: ZeroDivision"):
        run(x, x - 1)
    assert "weft::remainder+abs+add" in {event.name for event in profile.events()}


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual = (Path(__file__).parents[3] / "docs/inspecting.md").read_text()
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), {"__name__": "manual"})
    assert (tmp_path / "plan.html").exists()
