import os
import sys
from pathlib import Path

import pytest

from support import output_of, slow

JOBS = Path(__file__).with_name("library_jobs.py")
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
pytestmark = slow


@pytest.mark.parametrize("job", ["trainer", "accelerate", "lightning", "fabric", "sentence_transformers", "diffusers"])
def test_each_route_trains_as_pytorch_does(job, tmp_path):
    output_of([sys.executable, JOBS, job, tmp_path], **ENVIRONMENT)


def test_fsdp2_shards_over_two_processes(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    output_of([*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", JOBS, "fsdp", tmp_path], **ENVIRONMENT)
