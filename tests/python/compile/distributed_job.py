"""What each process of test_distributed.py runs."""

import copy
import gc
import sys
import warnings
import weakref

import torch
import torch.distributed as dist
import torch.distributed.nn  # noqa: F401  (imported any later, its default arguments keep the group for ever)

import torch_weft
from support import assert_close, channels_last


class Network(torch.nn.ModuleList):
    """Under DistributedDataParallel, Dynamo does not enter the forward of PyTorch's own Sequential."""

    def forward(self, x):
        return self[2](self[1](self[0](x)).tanh())


def train(device, compiles, **settings):
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(4, 8, 3), torch.nn.GroupNorm(2, 8), torch.nn.Conv2d(8, 3, 1)]
    model = Network(layers).to(memory_format=torch.channels_last)
    alone = copy.deepcopy(model)
    with torch.no_grad():
        model[0].weight += dist.get_rank()  # the first rank's weights must win
    parallel = torch.nn.parallel.DistributedDataParallel(model.to(device), **settings)
    run = torch.compile(parallel, backend="weft") if compiles else parallel
    for _ in range(3):  # the buckets are rebuilt after the first step
        images = channels_last(torch.randn(6, 4, 7, 7))
        model.zero_grad()
        alone.zero_grad()
        run(images.chunk(2)[dist.get_rank()].to(device)).square().mean().backward()
        alone(images).square().mean().backward()
        assert_close([weight.grad.cpu() for weight in model.parameters()], [w.grad for w in alone.parameters()])


def exchange(device):
    rank = dist.get_rank()
    mine = torch.full((2, 3), rank + 1.0, device=device)
    total = mine.clone()
    assert dist.all_reduce(total, async_op=True).get_future().wait()[0].device == total.device
    assert total.tolist() == [[3] * 3] * 2
    parts = [torch.empty_like(mine) for _ in range(2)]
    dist.all_gather(parts, mine)
    assert [part.mean().item() for part in parts] == [1, 2]
    row = torch.empty(1, 3, device=device)
    dist.reduce_scatter_tensor(row, mine)
    assert row.tolist() == [[3] * 3]
    with torch.inference_mode():
        column = torch.full((2, 2), float(rank), device=device)
        dist.broadcast(column[:, 1], 1)
        assert column.tolist() == [[rank, 1]] * 2
    theirs = torch.empty_like(mine)
    for work in (dist.irecv(theirs, 1 - rank), dist.isend(mine, 1 - rank)):
        work.wait()
    assert theirs.mean().item() == 2 - rank
    theirs.zero_()
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
    ):
        work.wait()
    assert theirs.mean().item() == 2 - rank
    names = [None, None]
    dist.all_gather_object(names, f"rank {rank}")
    assert names == ["rank 0", "rank 1"]
    dist.barrier()


if __name__ == "__main__":
    warnings.filterwarnings("error", "Grad strides do not match bucket view strides")
    on_device = sys.argv[1] == "device"
    where = torch_weft.device() if on_device else torch.device("cpu")
    dist.init_process_group("gloo")
    if on_device:
        exchange(where)
        train(where, compiles=False)
        train(where, compiles=False, gradient_as_bucket_view=True, find_unused_parameters=True)
    train(where, compiles=True)
    assert torch_weft.stats()["plan_hits"] > 0
    # Gloo's threads end with the group. One that is still dropping its last work when Python exits aborts the process.
    group = weakref.ref(dist.group.WORLD)
    torch.compiler.reset()
    gc.collect()
    dist.destroy_process_group()
    assert group() is None
