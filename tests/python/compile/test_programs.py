"""Small versions of real programs, and habits that go with them, by both routes."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import real_programs
import torch_weft
from support import assert_close, conv_block, slow

ROUTES = ("compile", "device")
# Dynamo takes several seconds over each of the others.
QUICK_TO_COMPILE = ("embed", "segment")


@pytest.fixture(autouse=True)
def weft_does_the_work(device, fresh_start):
    yield
    assert torch_weft.stats()["plans_built"] + torch_weft.stats()["plan_hits"] > 0


@pytest.mark.parametrize(
    ("program", "route"),
    [
        pytest.param(program, route, marks=[slow] if route == "compile" and program not in QUICK_TO_COMPILE else [])
        for program in real_programs.PROGRAMS
        for route in ROUTES
    ],
)
def test_a_program_matches_eager(program, route):
    want = real_programs.start(program, "eager", pretrained=False)()
    got = real_programs.start(program, route, pretrained=False)()
    real_programs.assert_alike(got, want)


class Habits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.repeated, self.last = conv_block().eval().requires_grad_(False), conv_block(), conv_block()
        self.last.register_forward_hook(lambda module, inputs, output: output * 2)

    def forward(self, x):
        x = checkpoint(self.repeated[0], self.frozen(x), use_reentrant=False)
        x.register_hook(lambda gradient: gradient * 3)
        if x.sum() > 0:  # breaks the graph
            x = -x
        return self.last(x)


@pytest.mark.parametrize("route", ROUTES)
def test_frozen_layers_checkpoints_hooks_and_graph_breaks(route):
    model, x = Habits(), torch.randn(2, 8, 6, 6)

    def gradients(route):
        twin = copy.deepcopy(model)
        where = real_programs.ROUTES[route](twin)
        twin(x.to(where)).square().mean().backward()
        return {name: weight.grad.cpu() for name, weight in twin.named_parameters() if weight.grad is not None}

    assert_close(gradients(route), gradients("eager"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("route", ROUTES)
def test_autocast_with_a_gradient_scaler(route, dtype):
    model = torch.nn.Sequential(conv_block(), torch.nn.Flatten(), torch.nn.LayerNorm(288), torch.nn.Linear(288, 5))
    images, labels = torch.randn(8, 8, 6, 6), torch.arange(8) % 5

    def train(route):
        twin = copy.deepcopy(model)
        where = real_programs.ROUTES[route](twin)
        optimizer = torch.optim.SGD(twin.parameters(), lr=0.005)
        scaler = torch.amp.GradScaler(where.type, init_scale=2.0**24, backoff_factor=2.0**-14)
        losses = []
        for _ in range(5):
            optimizer.zero_grad()
            with torch.autocast(where.type, dtype):
                logits = twin(images.to(where))
                loss = torch.nn.functional.cross_entropy(logits, labels.to(where))
            assert (logits.dtype, loss.dtype) == (dtype, torch.float32)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
        return losses, scaler.get_scale()

    (losses, scale), (eager_losses, eager_scale) = train(route), train("eager")
    assert scale == eager_scale == (2**10 if dtype == torch.float16 else 2**24)  # float16 overflows once
    assert losses == pytest.approx(eager_losses, rel=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_short_floats_add_up_in_float32(device, dtype):
    def totals(x):
        return x.sum(), x @ x.T, torch.conv2d(x[..., None, None], x[..., None, None])

    ones = torch.ones(1, 8192, dtype=dtype)  # neither dtype can add 1 to 2048
    for results in (totals(ones.to(device)), torch.compile(totals, backend="weft")(ones)):
        assert [result.item() for result in results] == [8192] * 3
