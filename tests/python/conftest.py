import pytest
import torch

import torch_weft


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    """A test that expects a fall-back says so."""
    monkeypatch.setenv("WEFT_FALLBACK", "error")
    torch._dynamo.reset()
    torch.manual_seed(0)
    torch_weft.reset_stats()


@pytest.fixture
def allow_fallbacks(fresh_start, monkeypatch):
    monkeypatch.setenv("WEFT_FALLBACK", "warn")
    monkeypatch.setattr("torch_weft._fallback._warned", set())
