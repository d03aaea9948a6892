"""The device among PyTorch's other features."""

import copy
import io
import multiprocessing
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_weft
from support import conv_block, moved, weft
from support.devices import assert_same
from torch_weft import _native


def test_the_module(device):
    assert torch_weft.device() == device == torch.device("weft:0")
    assert torch.weft.is_available() and torch.weft.get_device_name(device)
    assert torch.get_device_module(device) is torch.weft
    assert [name for name in dir(torch.weft) if not name.startswith("_")] == torch.weft.__all__
    last = torch.weft.device_count() - 1
    with torch.weft.device(last):
        assert torch.weft.current_device() == torch.ones(1, device="weft").device.index == last
    assert torch.weft.current_device() == 0
    assert torch.ones(1).weft().is_weft and not torch.ones(1).is_weft
    assert torch.nn.Linear(1, 1).weft().weight.device == device


def test_the_accelerator_interface(device):
    assert torch.accelerator.current_accelerator().type == "weft"
    assert torch.accelerator.device_count() == torch.weft.device_count()
    assert torch.accelerator.current_stream() == torch.weft.current_stream()
    assert torch.accelerator.memory_allocated() == torch.weft.memory_allocated()
    torch.accelerator.synchronize()
    torch.accelerator.current_stream().synchronize()


def test_bad_devices_are_refused(device):
    with pytest.raises(ValueError, match="weft device 99, expected one from 0"):
        torch.weft.set_device(99)
    with pytest.raises(ValueError, match="got the device cpu"):
        torch.weft.synchronize("cpu")
    with pytest.raises(RuntimeError, match="99"):
        torch.ones(1, device="weft:99")
    with pytest.raises(RuntimeError, match="device"):
        torch.ones(2, device=device) + torch.ones(2)


def test_memory_figures(device):
    size = 8 << 20
    torch.weft.synchronize()
    before = torch.weft.memory_allocated()
    x = torch.ones(size, dtype=torch.uint8, device=device)
    held = torch.weft.memory_allocated()
    assert size <= held - before < 2 * size
    del x
    assert torch.weft.memory_allocated() <= held - size
    assert min(torch.weft.max_memory_allocated(), torch.weft.memory_reserved()) >= held
    torch.weft.reset_peak_memory_stats()
    assert torch.weft.max_memory_allocated() == torch.weft.memory_allocated()
    reserved = torch.weft.memory_reserved()
    torch.weft.empty_cache()
    assert torch.weft.memory_reserved() <= reserved - size // 2
    assert torch_weft.stats()["plan_cache_bytes"] == 0


def test_one_tensor_for_results_of_different_sizes_is_refused(device):
    x, out = torch.ones(2, 3, device=device), torch.empty(0, device=device)
    with warnings.catch_warnings(), pytest.raises(RuntimeError, match=r"one out= tensor.* for several results"):
        warnings.simplefilter("ignore")  # that it is resized
        torch.ops.aten.native_layer_norm.out(x, [3], None, None, 1e-5, out0=out, out1=out, out2=out)


def test_too_much_memory_raises(device):
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**50, device=device)


def test_seeds_and_states(device):
    def draw(**settings):
        return torch.rand(8, device=device, **settings).tolist()

    torch.manual_seed(5)
    first, state, second = draw(), torch.weft.get_rng_state(), draw()
    assert first != second and torch.weft.initial_seed() == 5
    torch.weft.set_rng_state(state)
    with torch.random.fork_rng(devices=[0], device_type="weft"):
        assert draw() == second
    assert draw() == second

    own = torch.Generator(device).manual_seed(5)
    torch.weft.manual_seed(6)
    on_the_cpu = torch.get_rng_state()
    assert draw(generator=own) == first != draw()
    assert torch.equal(own.get_state(), state) and torch.equal(torch.get_rng_state(), on_the_cpu)

    torch.weft.seed()
    assert torch.weft.initial_seed() != 6
    torch.manual_seed(-1)
    assert torch.weft.initial_seed() == torch.initial_seed()
    with pytest.raises(ValueError, match="expected the 16 bytes"):
        torch.weft.set_rng_state(on_the_cpu)


def test_the_layout_does_not_change_what_is_drawn(device):
    torch.manual_seed(1)
    plain = torch.empty(6, 7, device=device).normal_()
    torch.manual_seed(1)
    assert torch.equal(torch.empty(14, 6, device=device)[::2].t().normal_(), plain)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpointed_dropout_draws_the_same_mask(device, use_reentrant):
    x = torch.ones(1000, device=device, requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x * x, 0.5) * x, x, use_reentrant=use_reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, 3 * y) and set(y.tolist()) == {0, 2}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("location", [None, "cpu", "weft", {"weft:0": "cpu"}], ids=str)
def test_saving_and_loading_keep_views_shared(device, location, zipped):
    base, file = torch.arange(24.0, device=device).view(4, 6), io.BytesIO()
    torch.save([base, base[1:, ::2].t(), base[:0].long()], file, _use_new_zipfile_serialization=zipped)
    file.seek(0)
    loaded, view, empty = torch.load(file, map_location=location, weights_only=zipped)
    assert loaded.is_weft == empty.is_weft == (location in (None, "weft"))
    assert (loaded.tolist(), view.stride()) == (base.tolist(), (2, 6))
    loaded[1, 0] = -1
    assert view[0, 0] == -1


def test_a_cpu_checkpoint_loads_onto_the_device(device):
    state, file = conv_block().state_dict(), io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    assert_same(list(torch.load(file, map_location=device).values()), list(state.values()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copied_model_is_its_own(device, duplicate):
    model = conv_block().to(device, memory_format=torch.channels_last)
    weight, copied = model[0].weight.detach().cpu(), duplicate(model)
    model[0].weight.detach().zero_()
    assert_same(copied[0].weight, weight)
    assert copied[0].weight.stride() == weight.stride()


@pytest.mark.parametrize(
    "x", [torch.tensor([[1.5, torch.nan], [-2e-7, torch.inf]]), torch.arange(3000), torch.tensor(True), torch.ones(0)]
)
def test_printing(device, x):
    def words(tensor):
        return "".join(repr(tensor).split())

    assert words(x.to(device)).replace(",device='weft:0'", "") == words(x) != words(x.to(device))


def test_a_fallback_is_named_once_counted_and_can_be_an_error(device, monkeypatch):
    x = torch.rand(3, 3).to(device)
    with pytest.raises(NotImplementedError, match=r"WEFT_FALLBACK=error.*linalg_eig"):
        torch.linalg.eig(x)
    monkeypatch.setenv("WEFT_FALLBACK", "warn")
    with pytest.warns(UserWarning, match="linalg_eig") as warnings:
        assert moved("fallbacks", lambda: [torch.linalg.eig(x) for _ in range(3)]) == 3
    assert len(warnings) == 1


def test_threads_train_at_once(device):
    def train(where, seed):
        x = torch.linspace(-1, 1, 12 * seed).view(-1, 4).to(where)
        weight = torch.ones(4, seed, device=where, requires_grad=True)
        for _ in range(20):
            (gradient,) = torch.autograd.grad((x @ weight).tanh().square().mean(), weight)
            weight.detach().sub_(gradient, alpha=0.1)
            if seed == 1:
                torch.weft.empty_cache()
        return weight

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(train, [device] * 8, range(1, 9))), [train("cpu", s) for s in range(1, 9)], 1e-5)


@pytest.mark.parametrize("pinned", [False, True])
def test_data_loader_workers(device, pinned):
    data = torch.arange(16.0)
    assert torch.ones(300, 300, device=device).sum() == 90_000
    loader = torch.utils.data.DataLoader(
        data, batch_size=4, num_workers=2, multiprocessing_context="fork", pin_memory=pinned, timeout=120
    )
    batches = list(loader)
    assert all(batch.is_pinned() == pinned for batch in batches)
    assert_same(torch.cat([batch.to(device, non_blocking=True) for batch in batches]), data)


def test_workers_may_load_from_the_device(device):
    data = torch.arange(16.0).view(8, 2)
    loader = torch.utils.data.DataLoader(
        data.to(device), batch_size=4, num_workers=1, multiprocessing_context="fork", timeout=120
    )
    if _native.offered_devices()[device.index][0] != "cpu":
        with pytest.raises(RuntimeError, match="forked"):
            list(loader)
        return
    assert_same(list(loader), data.split(4))


def test_memory_is_not_shared_with_other_processes(device):
    with pytest.raises(RuntimeError, match=r"send tensor\.cpu"):
        ForkingPickler.dumps(torch.ones(2, device=device))


def test_a_forked_child_works_or_is_told_why_not(device):
    def work():
        return (x @ x).sum().item()

    compiled = weft(lambda x: (x @ x).sum())

    def in_child():
        for attempt in (work, lambda: compiled(x).item(), lambda: x.sum().backward()):
            try:
                sender.send(attempt())
            except RuntimeError as error:
                sender.send(str(error))

    x = torch.ones(256, 256, device=device, requires_grad=True)
    want = work()
    compiled(x).backward()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    child = context.Process(target=in_child)
    child.start()
    try:
        for expected in (want, want, None):
            assert receiver.poll(120)
            answer = receiver.recv()
            assert answer == expected or "fork" in answer
    finally:
        child.kill()
        child.join()
    assert work() == want


OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {},
    "Adamax": {},
    "Adadelta": {},
    "Adafactor": {},
    "Adagrad": {},
    "ASGD": {},
    "NAdam": {},
    "RAdam": {},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Rprop": {},
}


@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_and_clipping(device, name, foreach):
    def train(where):
        weights = [torch.nn.Parameter(start.to(where, copy=True)) for start in starts]
        optimizer = getattr(torch.optim, name)(weights, lr=0.05, foreach=foreach, **OPTIMIZERS[name])
        norms = []
        for _ in range(7):
            optimizer.zero_grad()
            sum((weight - 3).square().sum() for weight in weights).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(weights, 20.0, foreach=foreach))
            torch.nn.utils.clip_grad_value_(weights, 4.0, foreach=foreach)
            optimizer.step()
        return [weights, norms]

    starts = [torch.randn(4, 3).t(), torch.randn(5), torch.randn(())]
    assert_same(train(device), train("cpu"), 1e-5)


@pytest.mark.parametrize(
    "settings",
    [{}, {"batch_first": True, "bias": False}, {"num_layers": 2, "bidirectional": True}],
    ids=lambda settings: "-".join(settings),
)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_recurrent_layers(device, kind, packed, settings):
    def run(where):
        layer, x = copy.deepcopy(model).to(where), sequence.to(where, copy=True).requires_grad_()
        given = torch.nn.utils.rnn.pack_padded_sequence(x, [2, 4, 1, 3], enforce_sorted=False) if packed else x
        y, state = layer(given)
        results = [y.data if packed else y, *(state if kind is torch.nn.LSTM else [state])]
        return [results, torch.autograd.grad(sum(r.sin().sum() for r in results), [x, *layer.parameters()])]

    model, sequence = kind(3, 5, **settings), torch.randn(4, 4, 3)
    assert_same(run(device), run("cpu"), 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype):
    layer, x = torch.nn.Linear(8, 4), torch.randn(3, 8)
    want = layer(x).detach()
    with torch.autocast("weft", dtype):
        y = layer.to(device)(x.to(device))
        loss = F.mse_loss(y, torch.zeros_like(y))
    loss.backward()
    assert (y.dtype, loss.dtype, layer.weight.grad.dtype) == (dtype, torch.float32, torch.float32)
    assert_same(y.float(), want, 2e-2)
