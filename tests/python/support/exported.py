"""Exported models, as a C++ program sees them."""

import json
import subprocess

import pytest
import torch
from torch import nn

import torch_weft
from support import BUILD, assert_close
from torch_weft._compile.importer import DTYPES


class CppError(Exception):
    pass


class Cpp:
    """Drives tests/cpp/tools/run_exported.cpp. Results are float64."""

    def __init__(self, folder):
        program = BUILD / "tests" / "cpp" / "weft_run_exported"
        assert program.exists(), f"{program} is missing; make test builds it"
        self.folder = folder
        self.process = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=folder)

    def __call__(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline() or '"the program ended"')
        if isinstance(answer, str):
            raise CppError(answer)
        return {
            name: torch.tensor([float(value) for value in values.split(",") if value], dtype=torch.float64).view(sizes)
            for name, (sizes, values) in answer.items()
        }

    def give(self, **inputs):
        for name, tensor in inputs.items():
            values = " ".join(map(str, tensor.double().flatten().tolist()))
            self("input", name, DTYPES[tensor.dtype].value, tensor.dim(), *tensor.shape, values)

    def run(self, training=False, **inputs):
        self.give(**inputs)
        return self("run", int(training))


@pytest.fixture
def cpp(tmp_path):
    driver = Cpp(tmp_path)
    with driver.process:
        yield driver
    assert driver.process.returncode == 0


class Lambda(nn.Module):
    """`function` gets the module and the input."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.linear = nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture
def export(cpp):
    def export_and_load(model, examples, **settings):
        torch_weft.export(model, examples, cpp.folder / "model.safetensors", **settings)
        cpp("load", "model.safetensors")
        return cpp

    return export_and_load


def assert_same(got, want):
    assert_close(got, {name: value.double() for name, value in want.items()})
