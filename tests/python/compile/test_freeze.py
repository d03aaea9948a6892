"""Weights are read afresh on each call, unless they are frozen."""

import copy
import gc

import pytest
import torch

from support import assert_close, conv_block, weft
from torch_weft import _native

FREEZE = {"freeze": True}


@pytest.fixture
def x():
    with torch.no_grad():
        yield torch.randn(2, 8, 6, 6)


def test_without_freeze_every_change_is_seen(x):
    model = conv_block().eval()
    run = weft(model)
    run(x)
    for change in (
        lambda: model[0].weight.data.mul_(-2),
        lambda: model[1].running_var.numpy().fill(3),
        lambda: model.load_state_dict(conv_block().state_dict(), assign=True),
    ):
        change()
        assert_close(run(x), model(x))


def test_frozen_weights_are_folded_once(x):
    model, other = conv_block().eval(), conv_block()
    run, optimizer = weft(model, options=FREEZE), torch.optim.SGD([*model.parameters(), *other.parameters()], 0.1)
    other[0].weight.grad = torch.ones_like(other[0].weight)

    def packs():
        with torch.profiler.profile() as profile:
            assert_close(run(x), model(x))
        return any("pack" in event.name for event in profile.events() if event.name.startswith("weft::"))

    assert packs()
    optimizer.step()
    assert not packs()


def step_one_element(model, kind):
    """Of the weight's elements it changes one, which lies between those that are sampled."""
    weight = model[0].weight
    weight.grad = torch.zeros_like(weight)
    weight.grad.view(-1)[40] = 1
    kind([weight], lr=1, fused=True).step()


UNCOUNTED_WRITES = {
    "fused_sgd": lambda model: step_one_element(model, torch.optim.SGD),
    "fused_adam": lambda model: step_one_element(model, torch.optim.Adam),
    "running_statistics": lambda model: model.train()(torch.randn(2, 8, 6, 6) + 3),
    "data": lambda model: model[0].weight.data.neg_(),
    "one_statistic": lambda model: model[1].running_var.data[5].mul_(9),
    "numpy": lambda model: model[0].weight.detach().numpy().fill(0.1),
}


@pytest.mark.parametrize("change", UNCOUNTED_WRITES)
def test_frozen_weights_follow_writes_that_pytorch_does_not_count(x, change):
    model = conv_block().eval()
    run = weft(model, options=FREEZE)
    before = run(x)
    UNCOUNTED_WRITES[change](model)
    model.eval()
    assert_close(run(x), model(x))
    assert not torch.allclose(run(x), before, atol=1e-3)


def test_frozen_weights_follow_a_compiled_step(x):
    model = conv_block().eval()
    run, optimizer = weft(model, options=FREEZE), torch.optim.SGD(model.parameters(), 1)
    run(x)
    model[0].weight.grad = torch.randn_like(model[0].weight)
    weft(optimizer.step, fullgraph=False)()
    assert_close(run(x), model(x))


def test_frozen_weights_on_the_device_follow_running_statistics(x, device):
    model, x = conv_block().eval().to(device), x.to(device)
    run = weft(model, options=FREEZE)
    run(x)
    model.train()(x + 3)
    model.eval()
    assert_close(run(x).cpu(), model(x).cpu())


def test_freeze_is_not_shared_with_other_compilations(x):
    model = conv_block().eval()
    weft(model, options=FREEZE)(x)
    run = weft(model)
    run(x)
    model[0].weight.data.neg_()
    assert_close(run(x), model(x))


def test_frozen_weights_that_are_replaced_or_visibly_written_are_folded_again(x):
    model = conv_block().eval()
    run = weft(model, options=FREEZE)
    run(x)
    model[0].weight.data = torch.randn_like(model[0].weight)
    assert_close(run(x), model(x))
    model.load_state_dict(conv_block().state_dict())
    assert_close(run(x), model(x))


def test_models_that_share_a_graph_keep_their_own_weights(x):
    models = [conv_block().eval() for _ in range(3)]
    for model in models * 2:
        assert_close(weft(model, options=FREEZE)(x), model(x))


def test_a_new_model_at_a_dead_ones_addresses(x):
    model = conv_block().eval()
    run, memory = weft(model, options=FREEZE), torch.empty(8, 8, 3, 3).numpy()
    for _ in range(3):
        model[0].weight.data = torch.from_numpy(memory).normal_()
        assert_close(run(x), model(x))


def test_constants_die_with_their_model():
    def run_a_new_model():
        model = conv_block(128).eval()
        with torch.no_grad():
            weft(model, options=FREEZE)(torch.randn(1, 128, 4, 4))
        return model

    run_a_new_model()
    gc.collect()
    model = run_a_new_model()
    with_model, weight_bytes = _native.memory_in_use(), model[0].weight.nbytes
    del model
    gc.collect()
    assert with_model - _native.memory_in_use() >= weight_bytes


def test_frozen_weights_serve_every_shape(x):
    model = conv_block().eval()
    run = weft(model, options=FREEZE, dynamic=True)
    for shape in [(2, 8, 6, 6), (3, 8, 17, 17), (5, 8, 4, 4)]:
        x = torch.randn(shape)
        assert_close(run(x), model(x))


def test_written_buffers_and_static_inputs_are_not_frozen(x):
    model = conv_block().train()
    eager, run = copy.deepcopy(model), weft(model, options=FREEZE)
    torch._dynamo.mark_static_address(x)
    for _ in range(3):
        x.data.normal_()
        assert_close(run(x), eager(x))
    assert_close(model.state_dict(), eager.state_dict())


def test_training_ignores_freeze():
    model, x = conv_block(), torch.randn(2, 8, 6, 6)
    run = weft(model, options=FREEZE)
    run(x)
    model[0].weight.data.neg_()
    assert_close(run(x), model(x))


def test_weights_made_in_inference_mode(x):
    with torch.inference_mode():
        model = conv_block().eval()
        run = weft(model, options=FREEZE)
        assert_close([run(x), run(x)], [model(x)] * 2)
        model.load_state_dict(conv_block().state_dict())
        assert_close(run(x), model(x))
