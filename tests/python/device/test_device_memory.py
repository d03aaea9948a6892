"""The device's storages: lazy clones, memory that is not initialised, sharing, and DataParallel's copies."""

import copy

import pytest
import torch

from support.devices import assert_same


def test_a_lazy_clone_has_the_layout_and_memory_of_its_own(device):
    x = torch.arange(12.0, device=device).view(3, 4)[1:, ::2]
    twin = torch._lazy_clone(x)
    x.zero_()
    twin.add_(1)
    assert (twin.stride(), twin.storage_offset()) == (x.stride(), x.storage_offset())
    assert twin.tolist() == [[5, 7], [9, 11]] and not x.any()


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.complex64, torch.int16, torch.bool])
def test_deterministic_mode_fills_new_memory_as_on_the_cpu(device, dtype):
    def made(where):
        zeros = torch.zeros(3, dtype=dtype).to(where)
        strided = torch.empty_strided((2, 3), (1, 4), dtype=dtype, device=where)
        return zeros.new_empty(2, 5), torch.empty_like(zeros), strided, zeros.clone().resize_(7)

    assert_same(made(device), made("cpu"))


def test_sharing_memory_is_refused_on_the_device_alone(device):
    with pytest.raises(RuntimeError, match=r"share_memory_.*weft:0"):
        torch.nn.Linear(2, 2).to(device).share_memory()
    assert torch.ones(2).share_memory_().is_shared()


@pytest.mark.filterwarnings("ignore:Using -1 to represent CPU")
@pytest.mark.skipif(torch.cuda.is_available(), reason="DataParallel then takes CUDA")
@pytest.mark.parametrize("batch_is_on_device", [False, True])
def test_data_parallel(device, batch_is_on_device):
    plain, batch = torch.nn.Linear(5, 3), torch.randn(4, 5, requires_grad=True)
    parallel = torch.nn.DataParallel(copy.deepcopy(plain))
    got, want = parallel(batch.to(device) if batch_is_on_device else batch), plain(batch)
    assert_same(got, want, 1e-5)
    gradients = torch.autograd.grad(got.square().sum(), (batch, parallel.module.weight))
    wanted = torch.autograd.grad(want.square().sum(), (batch, plain.weight))
    torch.testing.assert_close([x.cpu() for x in gradients], list(wanted))
