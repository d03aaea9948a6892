"""Two processes under torchrun, which talk through gloo on the loopback interface."""

import os
import pathlib
import subprocess
import sys

import pytest

from support import in_a_new_process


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


def test_the_exit_waits_for_threads_whose_work_has_ended_and_for_no_others():
    script = """
import time
from torch_weft._device.collectives import _when_done

class Receipt:
    def __init__(self, seconds):
        self.wait = lambda: time.sleep(seconds)

    def get_future(self):
        raise RuntimeError

    def __del__(self):
        time.sleep(1)
        print("finished")

_when_done(Receipt(3600), list)
_when_done(Receipt(0.2), list).wait()
"""
    assert in_a_new_process(script) == "finished\n"
