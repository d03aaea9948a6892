"""What the process holds. Each test has a process of its own, since it depends on the state of malloc and the heap."""

import torch

import torch_weft
from support import in_a_new_process, weft

PRELUDE = """
torch.set_num_threads(1)
def megabytes(field):
    return int(open("/proc/self/statm").read().split()[field]) * __import__("mmap").PAGESIZE >> 20
mapped, resident = lambda: megabytes(0), lambda: megabytes(1)
"""


def test_outputs_that_grow_reuse_the_memory_of_earlier_ones():
    script = """
@torch.compile(backend="weft", dynamic=True)
def extend(keys, values, row):
    return torch.cat([keys, row]), torch.cat([values, -row])
keys, values, row = torch.zeros(256, 1024), torch.zeros(256, 1024), torch.ones(2, 1024)
for step in range(200):
    keys, values = extend(keys, values, row)
    if step == 2:
        before = resident()
print(resident() - before)
"""
    assert int(in_a_new_process(PRELUDE + script)) < 40


def test_empty_cache_and_a_limit_on_address_space():
    script = """
import resource
function = torch.compile(lambda x: (x @ x.T).tanh().sum(0) @ x, backend="weft", dynamic=True)
function(torch.ones(4, 3))
torch_weft.empty_cache()
start = mapped()
resource.setrlimit(resource.RLIMIT_AS, ((start + 4096) << 20, resource.getrlimit(resource.RLIMIT_AS)[1]))
x = torch.ones(300, 3)
assert torch.allclose(function(x), (x @ x.T).tanh().sum(0) @ x, rtol=1e-4)
assert mapped() - start < 200, mapped() - start

before = resident()
torch.compile(lambda x: x.exp().cumsum(0).flip(0).cumsum(0)[0], backend="weft")(torch.zeros(16, 1 << 20))
held = resident() - before
torch_weft.empty_cache()
assert held > 50 and resident() - before < 25, (held, resident() - before)
assert torch_weft.stats()["plan_cache_bytes"] == 0 and not hasattr(torch, "weft")
"""
    in_a_new_process(PRELUDE + script)


def test_empty_cache_drops_the_devices_plans_too(device):
    x, compiled = torch.ones(5, device=device), weft(torch.cos)
    for _ in range(2):
        torch_weft.empty_cache()
        torch_weft.reset_stats()
        assert (x + x).tolist() == [2] * 5 and torch_weft.stats()["plans_built"] > 0
        torch.testing.assert_close(compiled(x).cpu(), torch.ones(5).cos())
