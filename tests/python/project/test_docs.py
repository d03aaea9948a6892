"""Runs the examples in the README and in docs/. A page's blocks of one language follow one another."""

import os
import shlex
import sys

import pytest
import safetensors.torch
import torch

import torch_weft
from support import BUILD, ROOT, assert_close, conv_block, output_of, slow
from support.doc_blocks import blocks, code_in

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
# The shell commands that are too large for this file, or change the system: what runs each, and by which words.
RUN_ELSEWHERE = {
    "sudo apt install": ("scripts/setup.sh", "scripts/apt-install.sh"),
    "pip install .": ("scripts/test-install.sh", '/bin/pip" install'),
    "pip install dist/*.whl": ("scripts/test-install.sh", "pip install"),
    "make wheel": ("scripts/test-install.sh", "scripts/build-wheel.sh"),
    "make check-macos": ("Makefile", "scripts/check-macos.sh"),
    "make test": (".ci/run", "make test"),
    "make demo": ("tests/python/project/test_examples.py", "bench/demo.py"),
    ".venv/bin/python examples/export_resnet.py": ("tests/python/export/test_export_models.py", "export_resnet.py"),
    "build/dev/examples/weft_example_classify": ("tests/python/export/test_export_models.py", "weft_example_classify"),
    ".venv/bin/python examples/export_chat.py": ("tests/python/project/test_examples.py", "export_chat.py"),
    "build/dev/examples/weft_example_continue_tokens": ("tests/python/project/test_examples.py", "continue_tokens"),
}
REPORT = "python -m torch_weft"
# The tests below run these, but for the README's C++ project, which scripts/test-cpp-install.sh builds.
RUN = {
    "python": {"README.md", "optimize.md", "usage.md", "device.md", "inspecting.md", "export.md"},
    "cpp": {"README.md", "cpp.md", "export.md"},
    "cmake": {"README.md"},
}


def commands_in(page):
    lines = code_in(page, "sh").replace("\\\n", "").splitlines()
    return [command for line in lines if (command := " ".join(shlex.split(line, comments=True)))]


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def run_python(name, **names):
    """Gives what the page's code leaves behind. `names` are those that it takes for granted."""
    exec(compile(code_in(PAGES[name], "python"), f"<{name}>", "exec"), names)
    return names


def run_cpp(name, shown, folder):
    """Runs the page's code as the body of main, and gives what it then prints for the expressions `shown`."""
    prints = "".join(f"std::cout << ({expression}) << '\\n';\n" for expression in shown)
    body = code_in(PAGES[name], "cpp")
    (folder / "main.cpp").write_text(f"#include <weft/weft.h>\n#include <iostream>\nint main() {{\n{body}{prints}}}\n")
    library = [f"-I{ROOT / 'include'}", f"-L{BUILD / 'src'}", "-lweft", f"-Wl,-rpath,{BUILD / 'src'}"]
    output_of([*shlex.split(os.environ.get("CXX") or "c++"), "-std=c++20", "main.cpp", *library, "-o", "main"])
    return output_of([folder / "main"]).splitlines()


@pytest.mark.parametrize("name", PAGES)
def test_something_runs_every_block(name):
    for language, code in blocks(PAGES[name]):
        assert language in ("sh", "text") or name in RUN.get(language, ()), f"nothing runs this block:\n{code}"
    for command in commands_in(PAGES[name]):
        runners = [runner for start, runner in RUN_ELSEWHERE.items() if f"{command} ".startswith(f"{start} ")]
        is_run = command.endswith(REPORT) or any(words in (ROOT / file).read_text() for file, words in runners)
        assert is_run, f"nothing runs {command!r}"


def test_blocks_are_found_wherever_they_stand(tmp_path):
    (tmp_path / "page.md").write_text("```python\na\n\nb\n```\n1. So:\n   ```\n   c\n   ```\n~~~rust\nd\n~~~\n")
    assert blocks(tmp_path / "page.md") == [("python", "a\n\nb\n"), ("", "c\n"), ("rust", "d\n")]


def test_the_readme(device):
    left = run_python("README.md")
    assert left["model"].bias.grad.tolist() == [2 * 30 * 30] * 8  # the number of output pixels
    assert torch_weft.stats()["plans_built"] + torch_weft.stats()["plan_hits"] > 2


def test_optimize():
    assert run_python("optimize.md")["model"].lm_head.weight.bits == 8
    assert torch_weft.stats()["plan_hits"] > 0


@torch.no_grad()
def test_usage():
    model, x = conv_block(), torch.randn(2, 8, 5, 5)
    frozen = run_python("usage.md", torch=torch, model=model)["model"]
    torch_weft.empty_cache()
    torch_weft._native.start_coverage()
    assert_close(frozen(x), model(x))
    assert "fold: fma" in torch_weft._native.coverage()  # the batch norm went into the convolution
    model[0].weight.data.zero_()
    assert_close(frozen(x), model(x))


def test_the_device(device):
    model, x = conv_block(), torch.randn(2, 8, 5, 5)
    want = model(x)
    compiled = run_python("device.md", torch=torch, model=model, x=x)["model"]
    assert model[0].weight.grad.device == device
    assert_close(compiled(x.to(device)).cpu(), want)


def test_inspecting(capsys, tmp_path):
    run_python("inspecting.md")
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("Graph 2, backward", "Weft agrees with eager PyTorch", "weft::"))
    assert "Timeline" in (tmp_path / "plan.html").read_text()


@slow
def test_export(tmp_path):
    run_python("export.md")
    count, loss = run_cpp("export.md", ["logits.numel()", "loss.item()"], tmp_path)
    assert int(count) == 4 * 1000
    assert 5 < float(loss) < 9  # chance is log(1000)
    before, after = (safetensors.torch.load_file(f"{name}.safetensors") for name in ("resnet", "tuned"))
    assert before.keys() == after.keys()
    assert not torch.equal(before["fc.weight"], after["fc.weight"])


@slow
def test_cpp(tmp_path):
    shown = ["pixels[0]", "pixels[1]", "values[0]", "gradient.conv.weight.numel()", "sum(slopes).item()"]
    printed = [float(line) for line in run_cpp("cpp.md", shown, tmp_path)]
    assert printed == pytest.approx([1, 0, 2 / 3, 16 * 3 * 3 * 3, 2 * 2 * 8 * 8], rel=1e-5)


@slow
@pytest.mark.parametrize("command", [c for page in PAGES.values() for c in commands_in(page) if c.endswith(REPORT)])
def test_the_report(command):
    settings = dict(word.split("=") for word in command.removesuffix(REPORT).split())
    assert "weft:0" in output_of([sys.executable, "-m", "torch_weft"], **settings)
