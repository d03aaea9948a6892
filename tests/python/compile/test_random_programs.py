"""Random whole programs by both routes. `python -m random_programs`, in this folder, runs more and shrinks failures."""

import pytest
import torch

from random_programs.families import generate
from random_programs.oracle import failure_of, is_refused_by_pytorch, oracle_for
from support import FULL
from torch_weft import _native

LARGEST = 60_000
# The C++ programs reach the rest, and every chain and kernel. An op on its own has no neighbours to share a cache with.
ANY_ROUTE = {"inline", "layouts", "fuse", "donation", "regions", "winograd", "post_ops", "chains"}
PASSES = {"device": ANY_ROUTE | {"direct_writes"}, "compile": ANY_ROUTE | {"fold", "halos"}}
COUNTS = {"device": 1000 if FULL else 100, "compile": 400 if FULL else 40}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("route", ["device", "compile"])
def test_random_programs_match_eager_and_reach_the_passes(route, device, allow_fallbacks):
    _native.start_coverage()
    for seed in range(COUNTS[route]):
        torch.manual_seed(seed)
        if (oracle := oracle_for(generate(seed, LARGEST))) is None:
            continue
        failure = failure_of(oracle, route)
        assert failure is None or is_refused_by_pytorch(oracle, route, failure), f"{seed}: {failure}\n{oracle.program}"
    assert {f"pass: {name}" for name in PASSES[route]} - set(_native.coverage()) == set()
