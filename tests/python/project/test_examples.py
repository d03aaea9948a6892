"""The demo, and the Python examples, which download pretrained weights."""

import gzip
import re
import sys

import pytest

import real_programs
from support import ROOT, output_of, slow

pytestmark = slow


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return lambda path, *arguments: output_of([sys.executable, ROOT / path, *arguments])


def test_the_demo(run):
    report = run("bench/demo.py", "--steps=3")
    eager, weft = map(float, re.search(r"^ +1 +([\d.]+) #+ +([\d.]+)", report, re.MULTILINE).groups())
    assert weft == pytest.approx(eager, abs=1e-3)
    assert "fallbacks 0" in report


def test_fine_tuning_learns_and_resumes(run, tmp_path):
    folder = tmp_path / "data/FashionMNIST/raw"
    folder.mkdir(parents=True)
    for packed in real_programs.FASHION_MNIST.glob("*.gz"):
        (folder / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    assert run("examples/fine_tune.py", "--images=1000", "--epochs=1").startswith("epoch 1:")
    (line,) = run("examples/fine_tune.py", "--images=1000", "--epochs=2").splitlines()
    assert line.startswith("epoch 2:")
    assert float(line.split()[2].rstrip("%")) > 40  # chance is 10


def test_generation(run):
    assert run("examples/generate_text.py", "One, two, three, four,").startswith("One, two, three, four, five, six")


def test_an_exported_chat_model_continues_in_cpp(run):
    from transformers import AutoTokenizer

    question = run("examples/export_chat.py", "chat.safetensors").split()
    answer = output_of([ROOT / "build/dev/examples/weft_example_continue_tokens", "chat.safetensors", "12", *question])
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "Paris" in tokenizer.decode(list(map(int, answer.split())))


def test_sentence_search(run):
    first, second = run("examples/find_sentence.py").splitlines()
    assert "Bread" in first
    assert "warp" in second
