"""Whole training steps on the CUDA emulator."""

import json
import re
import shutil
import subprocess

import pytest

from support import slow
from support.emulator import needs_emulator, on_the_emulator

pytestmark = needs_emulator
NVCC = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")

# weft:1 is the CPU engine, which draws the same numbers for dropout. Without dropout the witness is PyTorch.
TRAINING = """
import workloads

def train(contender, device, drops):
    workload = workloads.load({name!r}, 4)
    for module in workload.model.modules():
        if isinstance(module, torch.nn.Dropout) and not drops:
            module.p = 0.0
    step = workloads.make_step(workload, contender, 0.05, device)
    torch.manual_seed(1)
    losses = [float(step()) for _ in range(4)]
    assert losses[-1] < 0.99 * losses[0], "the losses say nothing about the gradients"
    return losses, {{name: x.cpu() for name, x in workload.model.state_dict().items()}}

torch.backends.cudnn.allow_tf32 = False
torch_weft.device()
assert torch.weft.get_device_name(0) == "Emulated H100 (CUDA)"
torch.testing.assert_close(train("weft", "weft:0", False), train("eager", "cpu", False), rtol=1e-3, atol=1e-4)
if "gpt" in {name!r}:
    torch.testing.assert_close(train("weft", "weft:0", True), train("weft", "weft:1", True), rtol=1e-3, atol=1e-4)
assert torch_weft.stats()["layout_copies"] == 0
"""


@pytest.mark.parametrize(
    ("name", "without"),
    [
        ("small_resnet/train", ""),
        pytest.param("small_resnet/train", "cublas,cudnn", marks=slow),
        pytest.param("small_gpt2/train", "", marks=slow),
        pytest.param("small_gpt2/train", "cublas,cudnn", marks=slow),
    ],
)
def test_training_agrees_with_the_cpu(name, without):
    on_the_emulator(TRAINING.format(name=name), WEFT_CUDA_WITHOUT=without)


def test_an_op_on_lists_is_one_launch_and_acts_as_its_calls_in_turn():
    on_the_emulator("""
from torch_weft import _native

def launches(work):
    before = _native.launches_and_waits(0)[0]
    work()
    return _native.launches_and_waits(0)[0] - before

device = torch_weft.device()
xs = [torch.ones(5 + 7 * i).to(device) for i in range(20)]
ys = [x + 1 for x in xs]
assert launches(lambda: torch._foreach_add_(xs, ys, alpha=0.5)) == 1
assert all(x.cpu().eq(2).all() for x in xs)

def awkward(place):
    flat = torch.arange(40.0).to(place)
    a, b, c = flat[:10], flat[10:20], flat[15:25]
    torch._foreach_add_([a, b, c, a], [b, a, a, c])
    torch._foreach_mul_([a, a, flat[30:]], [2.0, 3.0, 4.0])
    torch._foreach_mul_([a, b], torch.tensor(0.5))
    torch._foreach_copy_([a, flat[25:35]], [torch.ones(10), a])
    torch._foreach_sub_([b, torch.ones(3, dtype=torch.int64, device=place), flat[:0], c], 1)
    try:
        torch._foreach_add_([a, b, c], [b, flat[:3], a])
    except RuntimeError:
        return flat.cpu()
    raise AssertionError("sizes that differ were taken")

assert torch.equal(awkward(device), awkward("cpu"))

for name, settings in (("SGD", {"momentum": 0.9}), ("AdamW", {}), ("AdamW", {"fused": True})):
    def trained(place):
        torch.manual_seed(0)
        weights = [torch.randn(3, 1 + i).to(place).requires_grad_() for i in range(6)]
        optimizer = getattr(torch.optim, name)(weights, lr=0.1, **settings)
        for _ in range(3):
            for weight in weights:
                weight.grad = weight.detach().sin()
            optimizer.step()
        return [weight.detach().cpu() for weight in weights]
    torch.testing.assert_close(trained(device), trained("cpu"))
""")


# The second step, whole: forward, loss, backward and SGD. A replayed graph would hide its launches.
COUNTING = """
import json, workloads
from torch_weft import _native

step = torch.autocast(torch_weft.device().type, torch.bfloat16)(
    workloads.make_step(workloads.load({name!r}), "weft", device="weft")
)
step()
before = _native.launches_and_waits(0)[0]
print(json.dumps([float(step()), _native.launches_and_waits(0)[0] - before]))
"""


@slow
@pytest.mark.parametrize(
    ("name", "most_launches", "taken_by_cudnn"),
    [("distilgpt2/train", 200, ["attention"] * 12), ("resnet18/train", 170, ["conv"] * 59)],
)
def test_a_bfloat16_step_has_few_launches_and_no_spills(name, most_launches, taken_by_cudnn, tmp_path):
    printed = on_the_emulator(COUNTING.format(name=name), WEFT_CUDA_WITHOUT="graphs", WEFT_DUMP=str(tmp_path))
    loss, launches = json.loads(printed)
    tasks = "".join(path.read_text() for path in tmp_path.glob("*/*-tasks.txt"))
    print(f"{name}: {launches} launches")
    assert 0 < loss < 12
    assert launches <= most_launches
    assert re.findall(r"^(attention|conv).*\(cuDNN", tasks, re.MULTILINE) == taken_by_cudnn
    assert "not cu" not in tasks

    if NVCC is None:
        pytest.skip("there is no nvcc, to look for spills")
    kernels = sorted({path.read_text() for path in tmp_path.glob("*/*-kernel-*.txt")})
    # Each has the same names, so each gets a namespace.
    renamed = [kernel.replace("weft_kernel", f"kernel_{i}") for i, kernel in enumerate(kernels)]
    source = tmp_path / "kernels.cu"
    source.write_text("".join(f"namespace space_{i} {{\n{kernel}}}\n" for i, kernel in enumerate(renamed)))
    command = [NVCC, "-arch=sm_90", "--fmad=false", "-w", "-cubin", "-Xptxas", "-v", source]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    in_memory = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", report)
    assert len(in_memory) >= len(kernels) > 10
    assert set(in_memory) == {("0", "0", "0")}, report
