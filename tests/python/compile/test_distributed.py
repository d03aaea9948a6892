"""Two processes under torchrun, which talk through gloo on the loopback interface."""

import os
import pathlib
import subprocess
import sys

import pytest


@pytest.mark.parametrize("route", ["compile", "device"])
def test_two_processes_give_the_gradients_of_one(route):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run(
        [*torchrun, *meeting, pathlib.Path(__file__).with_name("distributed_job.py"), route],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert "Grad strides" not in done.stderr
    assert "Overriding" not in done.stderr
