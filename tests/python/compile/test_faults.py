"""What goes wrong in long runs leaves no hang, crash or leak."""

import gc
import signal

import pytest
import torch

import real_programs
from support import assert_close, conv_block, in_a_new_process, slow, weft
from torch_weft import _native

pytestmark = pytest.mark.usefixtures("device")


def memory_in_use():
    gc.collect()
    return _native.memory_in_use()


def test_ctrl_c_ends_a_long_plan_before_its_last_step():
    def long_run(x, finished):
        for _ in range(200):
            x = (x @ x).tanh()
        finished.add_(x[0, 0] * 0 + 1)

    compiled, finished = weft(long_run, dynamic=True), torch.zeros(())
    compiled(torch.eye(4), finished)
    before = memory_in_use()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            large = torch.eye(2000)  # three teraflop in all
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            compiled(large, finished)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert finished == 1
    assert memory_in_use() == before
    compiled(torch.eye(4), finished)
    assert finished == 2


@pytest.mark.parametrize("route", ["compile", "device"])
def test_an_exception_inside_backward_leaks_nothing(route):
    model, x = conv_block(), torch.randn(2, 8, 6, 6)
    want = torch.autograd.grad(model(x).square().sum(), model[0].weight)[0]
    x = x.to(real_programs.ROUTES[route](model))

    def refuse(gradient):
        raise ZeroDivisionError

    def fail():
        output = model(x)
        output.register_hook(refuse)
        with pytest.raises(ZeroDivisionError):
            output.square().sum().backward()

    fail()
    before = memory_in_use()
    for _ in range(3):
        fail()
    assert memory_in_use() == before
    assert_close(torch.autograd.grad(model(x).square().sum(), model[0].weight)[0].cpu(), want)


def test_a_failed_allocation_in_the_middle_of_a_plan_leaks_nothing():
    compiled = weft(lambda x: (x.exp().cumsum(0)[:, None] * x).cumsum(1).amax(), dynamic=True)
    compiled(torch.zeros(5))
    before = memory_in_use()
    with pytest.raises(torch.OutOfMemoryError):
        compiled(torch.zeros(2**23))
    assert memory_in_use() == before
    assert compiled(torch.zeros(5)) == 0


def test_exit_with_work_that_nothing_waits_for():
    in_a_new_process("""
import threading
x = torch.eye(300, device=torch_weft.device(), requires_grad=True)
compiled = torch.compile(lambda x: (x @ x).tanh(), backend="weft")
awaiting_backward = [compiled(x), compiled(x.cpu()), (x @ x).to("cpu", non_blocking=True)]
threading.Thread(target=lambda: [(x @ x).sum().backward() for _ in range(20)]).start()
""")


SOAK = """
import random, sys
import transformers
sys.path.append({bench!r})
import real_programs
sizes = dict(hidden_size=64, num_hidden_layers=2, num_attention_heads=4, intermediate_size=128, vocab_size=500)
model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)).train({trains})
device = real_programs.ROUTES[{route!r}](model)
optimizer = torch.optim.AdamW(model.parameters())
random.seed(0)
for call in range(1, 2001):
    tokens = torch.randint(500, (2, 24 if model.training else random.randint(2, 512))).to(device)
    with torch.set_grad_enabled(model.training):
        logits = model(tokens).logits
    if model.training:
        optimizer.param_groups[0]["lr"] = 1e-3 / call
        optimizer.zero_grad()
        logits.square().mean().backward()
        optimizer.step()
    if call in (500, 2000):
        print(open("/proc/self/statm").read().split()[1])
"""


@slow
@pytest.mark.parametrize("trains", [False, True], ids=["random lengths", "changing learning rate"])
@pytest.mark.parametrize("route", ["compile", "device"])
def test_memory_levels_off(route, trains, pytestconfig):
    script = SOAK.format(bench=str(pytestconfig.rootpath / "bench"), route=route, trains=trains)
    early, late = map(int, in_a_new_process(script).split())
    assert late <= 1.05 * early
