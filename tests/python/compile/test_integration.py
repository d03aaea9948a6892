"""The back end among PyTorch's other features."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_weft
from support import assert_close, check, conv_block, weft


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def test_compiled_autograd():
    def step(model, x):
        model(x).square().sum().backward()

    model, x = conv_block(), torch.randn(2, 8, 5, 5)
    eager = copy.deepcopy(model)
    with torch._dynamo.config.patch(compiled_autograd=True):
        weft(step, fullgraph=False)(model, x)
    step(eager, x)
    assert_close(gradients(model), gradients(eager))


def test_distributed_data_parallel_splits_the_graph_at_its_buckets():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def keep_local(state, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    class Model(torch.nn.ModuleList):
        def forward(self, x):
            return self[1](self[0](x).tanh())

    model = Model([torch.nn.Linear(520, 520) for _ in range(2)])
    eager = copy.deepcopy(model)
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        parallel.register_comm_hook(None, keep_local)
        run = weft(parallel, fullgraph=False)
        for x in (torch.randn(2, 520), torch.randn(3, 520)):
            run(x).sum().backward()
            eager(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close(gradients(model), gradients(eager))
    counters = torch_weft.stats()
    assert counters["plans_built"] + counters["plan_hits"] == 8  # two steps, two buckets, two directions


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_around_a_compiled_dropout_draws_the_same_mask(use_reentrant):
    x = torch.ones(1000, requires_grad=True)
    y = checkpoint(weft(lambda x: F.dropout(x * x, 0.5)), x, use_reentrant=use_reentrant)
    y.sum().backward()
    assert_close(x.grad, 2 * y)


def test_a_hook_may_change_a_saved_tensors_layout():
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.contiguous(), lambda tensor: tensor):
        check(conv_block(), torch.randn(2, 8, 5, 5, requires_grad=True))


def test_function_transforms_inside_the_graph():
    def per_sample_gradients(x, w):
        return torch.func.vmap(torch.func.grad(lambda w, row: (row @ w).tanh().sum()), (None, 0))(w, x)

    check(per_sample_gradients, torch.randn(5, 3), torch.randn(3, 2))


def test_an_optimizers_in_place_updates():
    def update(p, a, b, rate):
        p.addcmul_(a, b, value=0.25)
        p.addcdiv_(a, b.exp(), value=-2)
        p.lerp_(a, 0.1)
        p.add_(b * rate)

    check(update, *torch.randn(3, 7), torch.tensor(0.5))


def test_gradients_can_be_stored_and_shared():
    layer = torch.nn.Linear(4, 3)
    weft(layer)(torch.randn(2, 4)).square().sum().backward()
    gradient, file = layer.weight.grad, io.BytesIO()
    torch.save(gradient, file)
    file.seek(0)
    assert torch.equal(torch.load(file), gradient.share_memory_())


def test_a_call_in_a_forked_worker():
    run, x = weft(conv_block().eval().requires_grad_(False)), torch.randn(4, 8, 32, 32)
    want = run(x)
    loader = torch.utils.data.DataLoader(
        [x], batch_size=None, collate_fn=run, num_workers=1, multiprocessing_context="fork", timeout=120
    )
    assert_close(list(loader), [want])
