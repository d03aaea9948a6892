"""What happens once in a process: importing the package, and registering the device."""

import subprocess
import sys

import pytest
import torch

from support import in_a_new_process, slow
from torch_weft import __main__ as command

# The real shim is built by then.
pytestmark = pytest.mark.usefixtures("device")


def test_threads_may_race_to_register_after_a_backward_pass():
    script = """
import warnings
from concurrent.futures import ThreadPoolExecutor
warnings.simplefilter("error")
assert torch.accelerator.current_accelerator(check_available=True) is None or torch.cuda.is_available()
assert not hasattr(torch, "weft") and torch._C._get_privateuse1_backend_name() == "privateuseone"
torch.ones(1, requires_grad=True).sum().backward()
with ThreadPoolExecutor(4) as pool:
    (device,) = set(pool.map(lambda _: torch_weft.device(), range(4)))
x = torch.ones(2, requires_grad=True)
x.to(device).mul(3).sum().backward()
print(x.grad.tolist())
"""
    assert in_a_new_process(script, CUDA_VISIBLE_DEVICES="") == "[3.0, 3.0]\n"


def test_a_seed_from_before_the_device_existed_holds():
    script = """
torch.manual_seed(41)
early = torch.randn(5, device=torch_weft.device())
torch.manual_seed(41)
print(early.equal(torch.randn_like(early)), torch.weft.initial_seed())
"""
    assert in_a_new_process(script) == "True 41\n"


def test_a_failure_leaves_pytorch_as_it_was_and_the_next_try_works(tmp_path):
    script = f"""
import os, pytest
with pytest.MonkeyPatch.context() as patch:
    patch.setenv("XDG_CACHE_HOME", {str(tmp_path)!r})
    patch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match="needs a C..20 compiler"):
        torch_weft.device()
    assert not hasattr(torch, "weft") and torch._C._get_privateuse1_backend_name() == "privateuseone"
    assert torch.compile(torch.neg, backend="weft")(torch.ones(1)) == -1
x = torch.ones(2, device=torch_weft.device())
print(torch.compile(lambda x: x * 2 + 1, backend="weft")(x))
"""
    assert in_a_new_process(script) == "tensor([3., 3.], device='weft:0')\n"


@slow
def test_another_package_may_have_the_place():
    script = """
import pytest
torch.utils.rename_privateuse1_backend("other")
with pytest.raises(RuntimeError, match="'other' has it"):
    torch_weft.device()
"""
    in_a_new_process(script)


def test_the_report(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["torch_weft"])
    assert command.main() is None
    report = capsys.readouterr().out
    assert all(part in report for part in (torch.__version__, torch.weft.get_device_name(0), "device is built"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command.main()
    assert "not built yet" in capsys.readouterr().out


@slow
def test_the_build_command_fails_with_a_message(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "false")
    done = subprocess.run([sys.executable, "-m", "torch_weft", "build-device"], capture_output=True, text=True)
    assert done.returncode == 1 and "could not be built" in done.stderr and "Traceback" not in done.stderr
