"""Whole training steps on OpenCL. WEFT_DEVICES is read once, so each runs in a process of its own."""

import json
import os

import pytest

import workloads
from support import ROOT, in_a_new_process, slow

STEPS = 3
TRAINING = """
import json, workloads
from torch_weft import _native
if _native.offered_devices()[0][0] != "opencl":
    print(json.dumps({{"missing": _native.missing_devices()[0]}}))
    raise SystemExit
step = workloads.make_step(workloads.load({name!r}, {batch}), "weft", {rate}, "weft")
losses, waits = [], [_native.launches_and_waits(0)[1]]
for _ in range({steps}):
    losses.append(float(step()))
    waits.append(_native.launches_and_waits(0)[1])
print(json.dumps({{"device": _native.offered_devices()[0][1], "losses": losses, "waits": waits, **torch_weft.stats()}}))
"""


@pytest.mark.parametrize(
    ("name", "batch", "rate"), [("small_resnet/train", 4, 0.05), pytest.param("resnet18/train", 2, 1e-4, marks=slow)]
)
def test_a_compiled_training_step_copies_nothing_and_waits_only_to_be_read(name, batch, rate):
    printed = in_a_new_process(
        TRAINING.format(name=name, batch=batch, rate=rate, steps=STEPS),
        WEFT_DEVICES="opencl,cpu",
        # PoCL has a cache of its own, and compiles a kernel a second time to give Weft's a binary.
        WEFT_KERNEL_CACHE_MB="0",
        PYTHONPATH=os.pathsep.join([str(ROOT / "python"), str(ROOT / "bench")]),
    )
    got = json.loads(printed)
    wanted = os.environ.get("WEFT_TEST_GPU_NAME", "")
    if "missing" in got:
        assert not wanted, f"expected the device {wanted}, but {got['missing']}"
        pytest.skip(got["missing"])
    assert wanted in got["device"]
    assert got["layout_copies"] == got["fallbacks"] == 0
    # The one wait of a step is the read of its loss, which follows the update.
    assert got["waits"] == list(range(STEPS + 1))
    eager = workloads.make_step(workloads.load(name, batch), "eager", rate)
    want = [float(eager()) for _ in range(STEPS)]
    assert got["losses"] == pytest.approx(want, rel=1e-3)
    assert want[-1] < 0.99 * want[0], "the losses say nothing about the gradients"


def test_opencl_is_used_only_when_it_is_named_and_then_agrees_with_the_cpu_engine(device):
    script = """
import copy
from torch_weft import _native
if _native.offered_devices()[0][0] != "opencl":
    raise SystemExit
first = torch_weft.device()
x = torch.tensor([torch.inf, -torch.inf, torch.nan, 3e9 + 1024, -1e19, -2.5])
for dtype in (torch.uint8, torch.int16, torch.int32, torch.int64):
    assert x.to(first).to(dtype).tolist() == x.to(dtype).tolist()
x = torch.randn(6, 40)
torch.testing.assert_close((x * 1e25).to(first).std(1).cpu(), (x * 1e25).std(1))
if not torch.cuda.is_available():
    plain = torch.nn.Linear(40, 2)
    parallel = torch.nn.DataParallel(copy.deepcopy(plain).to(first))
    assert len(parallel.device_ids) > 1
    for model in (plain, parallel):
        model(x).square().sum().backward()
    torch.testing.assert_close(parallel.module.weight.grad.cpu(), plain.weight.grad, rtol=1e-4, atol=1e-4)
print("agrees")
"""
    listing = "print([name for name, _ in torch_weft._native.offered_devices()])"
    assert in_a_new_process(listing, WEFT_DEVICES="") == "['cpu']\n"
    if not in_a_new_process(script, WEFT_DEVICES="OpenCL, cpu", WEFT_KERNEL_CACHE_MB="0"):
        pytest.skip("there is no OpenCL device")
