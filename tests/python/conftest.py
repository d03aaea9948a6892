import contextlib
import os

import pytest
import torch

import torch_weft

# The verifier runs after each pass, here and in the processes that tests start, and a dropped rewrite is an error.
os.environ.setdefault("WEFT_VERIFY", "strict")


def pytest_collection_finish(session):
    """Registers the device before any test, so that the order of the tests does not matter."""
    if not session.config.option.collectonly and any("device" in item.fixturenames for item in session.items):
        with contextlib.suppress(RuntimeError):  # the tests that need it report it
            torch_weft.device()


@pytest.fixture(scope="session")
def device():
    return torch_weft.device()


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    """A test that expects a fall-back says so."""
    monkeypatch.setenv("WEFT_FALLBACK", "error")
    torch._dynamo.reset()
    torch.manual_seed(0)
    torch_weft.reset_stats()


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def allow_fallbacks(fresh_start, monkeypatch):
    monkeypatch.setenv("WEFT_FALLBACK", "warn")
    torch_weft._native.forget_announced_fallbacks()
