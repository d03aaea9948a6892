"""What `make gpu-check` does when things go wrong. None of this needs a GPU."""

import os
import subprocess
import sys
import time

import pytest
import torch

import worker
from agreement import BFLOAT16, TF32, lasting_disagreements
from gpu_check import cores, dropout, race
from gpu_check.jobs import Job, run_all
from gpu_check.kernels import summary_of
from gpu_check.machine import Route
from gpu_check.turns import time_in_turns
from support import ROOT


def shell(script):
    return Job(script, ["sh", "-c", script], dict(os.environ))


def test_a_deadline_ends_jobs_and_their_children(tmp_path):
    late = tmp_path / "late"
    jobs = [shell("true"), shell("echo so far; exit 3"), Job("absent", [tmp_path / "absent"], {})]
    jobs += [shell(f"echo begun; (sleep 2; touch {late}) & sleep 60"), shell("true")]
    start = time.monotonic()
    assert not run_all(jobs, 1, start + 1.5)
    assert [job.state for job in jobs] == ["passed", "failed", "failed", "out of time", "not started"]
    assert "so far" in jobs[1].output() and "status 3" in jobs[1].output() and "begun" in jobs[3].output()
    time.sleep(start + 3.5 - time.monotonic())
    assert not late.exists()


def test_racers_are_timed_alone_and_one_that_is_never_warm_stops_no_other(tmp_path):
    turns = tmp_path / "turns"
    racer = f"echo '{worker.IS_WARM}'; read turn; echo on >>{turns}; sleep 0.2; echo off >>{turns}"
    jobs = [shell(racer), shell("sleep 60"), shell("false"), shell(racer)]
    time_in_turns(jobs, time.monotonic() + 4)
    assert [job.state for job in jobs] == ["passed", "out of time", "failed", "passed"]
    assert turns.read_text().split() == ["on", "off", "on", "off"]


def test_a_ratio_needs_every_workload():
    routes = [Route(name, "cuda") for name in ("eager", "eager-channels-last", "inductor")]
    routes.append(Route("weft", "cuda:0", "cuda"))
    times = {"a": [0.004, 0.002, 0.001, 0.001], "b": [0.016, 0.032, None, 0.002]}
    seconds = {(name, route): t for name in times for route, t in zip(routes, times[name], strict=True) if t}
    assert race.table_of(seconds, list(times), routes)[-1] == ["cuda, compiled on cuda:0", "1.00", "2.00", "4.00x", ""]


def test_cores_are_compared_with_one_and_with_eager():
    seconds = {("a", "weft", 1): 0.008, ("a", "weft", 4): 0.002, ("a", "eager-channels-last", 4): 0.003}
    assert cores.table_of(seconds, ["a"], [1, 4])[1:] == [
        ["a", "1", "8.00", "1.00x", "", "", ""],
        ["a", "4", "2.00", "4.00x", "3.00", "", "1.50x"],
    ]


def test_a_test_that_crashes_is_named():
    shard = shell("printf '[ RUN      ] A.b\\n[       OK ] A.b (1 ms)\\n[ RUN      ] Ops/C.d/add\\n'; exit 139")
    run_all([shard], 1, time.monotonic() + 30)
    assert summary_of([shard]) == "1 passed, 0 skipped, 1 failed or did not end: Ops/C.d/add"


@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_a_wrong_model_is_caught(factor):
    lines = lasting_disagreements(torch.nn.Linear(4, 3), torch.randn(5, 4), lambda model: lambda x: model(x) * factor)
    assert [line.split()[0] for line in lines] == ["logits", "weight", "bias"]


@pytest.mark.parametrize(("spoils_value", "names"), [(True, ["logits", "weight", "bias"]), (False, [])])
def test_only_gradients_get_a_second_chance(spoils_value, names):
    factors = iter([1.5, 1])

    def route(model):
        def run(x):
            y = model(x)
            wrong = y * next(factors)
            return wrong if spoils_value else y.detach() + (wrong - wrong.detach())

        return run

    lines = lasting_disagreements(torch.nn.Linear(4, 3), torch.randn(5, 4), route)
    assert [line.split()[0] for line in lines] == names


def test_each_precision_has_its_own_bound():
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 8)), torch.randn(9, 64)
    narrowed = torch.autocast("cpu", torch.bfloat16)
    assert not lasting_disagreements(model, x, narrowed, precision=BFLOAT16)
    assert lasting_disagreements(model, x, narrowed)
    for precision, factor in ((BFLOAT16, 1.05), (TF32, 1.01)):
        assert lasting_disagreements(model, x, lambda m, by=factor: lambda x: m(x) * by, precision=precision)


def with_another_mask_for_the_gradient(*operands):
    first, second = dropout.layers(*operands), dropout.layers(*operands)
    return first[0].detach() + (second[0] - second[0].detach()), first[1]


def with_one_mask_for_ever(*operands):
    torch.manual_seed(1)
    return dropout.layers(*operands)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("layers", "words"),
    [
        (dropout.layers, None),
        (with_another_mask_for_the_gradient, "the gradient of query is off"),
        (with_one_mask_for_ever, "1.000 of attention is as in the next step"),
        (lambda *operands: tuple(0.75 * each for each in dropout.layers(*operands)), "attention is off"),
    ],
)
def test_wrong_dropout_is_caught(layers, words, dtype):
    faults = "\n".join(dropout.faults_of(layers, torch.device("cpu"), dtype, is_causal=False))
    assert words in faults if words else not faults


@pytest.mark.parametrize(("cmake", "words"), [("exit 1", "failed"), ("sleep 60", "out of time")])
def test_the_report_is_written_when_the_build_goes_wrong(tmp_path, cmake, words):
    (tmp_path / "cmake").write_text(f"#!/bin/sh\necho the reason\n{cmake}\n")
    (tmp_path / "cmake").chmod(0o755)
    done = subprocess.run(
        [sys.executable, "-m", "gpu_check", "--seconds=5", f"--build={tmp_path}/build", f"--report={tmp_path}"],
        env={**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT / "bench")},
        capture_output=True,
        timeout=30,
    )
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 1
    assert report.startswith("# GPU check: FAILED") and f"configure ({words})" in report
    assert "the reason" in (tmp_path / "failures.txt").read_text()
