"""The builder of the device's shim, on a few tiny sources and a compiler that only takes notes."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from torch_weft import _native
from torch_weft._device import build, build_cache, shim
from torch_weft._device.build import Shim

SOURCES = {
    "python/shim/one.cpp": '#include "own.h"\n#include <vector>\n',
    "python/shim/two.cpp": '#include "shared.h"\n',
    "python/shim/own.h": '#include "core/deep.h"\n',
    "python/bindings/shared.h": "",
    "python/bindings/shared.cpp": '#include "shared.h"\n',
    "src/core/deep.h": "",
    "src/core/unused.h": "",
}
# It notes its calls, and runs the lines of the sources that begin with "//!".
COMPILER = """#!/bin/sh
for output; do :; done
echo $output >>{log}
[ $output = shim.so ] || eval "$(sed -n 's|^//!||p' python/shim/*.cpp)"
cat shim.cpp >$output
"""


class Project:
    def __init__(self, folder):
        self.root, self.log, self.compiler = folder / "root", folder / "log", folder / "c++"
        for name, text in SOURCES.items():
            self.write(name, text)
        self.compiler.write_text(COMPILER.format(log=self.log))
        self.compiler.chmod(0o755)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def builds(self):
        """Since it was last asked."""
        calls = self.log.read_text().split() if self.log.exists() else []
        self.log.unlink(missing_ok=True)
        return calls.count("shim.o")

    def build(self):
        """Whether that took the compiler."""
        Shim().build()
        assert Shim().cached()
        return self.builds() > 0


@pytest.fixture
def project(tmp_path, monkeypatch):
    made = Project(tmp_path)
    monkeypatch.setattr(build, "ROOT", made.root)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(build, "PACKAGED", tmp_path / "packaged")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("CXX", str(made.compiler))
    monkeypatch.setenv("CCACHE_DISABLE", "1")
    return made


def cached(pattern):
    return list(build_cache.folder().glob(pattern))


def test_it_builds_once_and_says_so(project, capsys):
    assert not Shim().cached()
    assert project.build()
    assert f"Building the weft device, once for PyTorch {torch.__version__}" in capsys.readouterr().err
    assert all(name.encode() in Shim().cached().read_bytes() for name in SOURCES if name.endswith(".cpp"))
    assert not project.build()
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("name", [*SOURCES, "python/shim/new.cpp"])
def test_an_edit_to_what_it_reads_rebuilds_it(project, name):
    project.build()
    project.write(name, SOURCES.get(name, "") + "// edited\n")
    assert project.build() == ("unused" not in name)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch, "__version__", "9.9.0"),
        (torch.version, "git_version", "0" * 40),
        (torch, "compiled_with_cxx11_abi", lambda: False),
        (_native, "version", "9.9.9"),
    ],
)
def test_an_upgrade_rebuilds_it(project, monkeypatch, owner, name, value):
    project.build()
    before = Shim().packaged
    monkeypatch.setattr(owner, name, value)
    assert Shim().packaged != before
    assert project.build()


def test_a_wheels_build_serves_every_build_of_that_release(project, monkeypatch):
    before = Shim().packaged
    monkeypatch.setattr(torch, "__version__", torch.__version__.partition("+")[0] + "+other")
    assert Shim().packaged == before
    project.write("src/core/deep.h", "// edited\n")
    assert Shim().packaged != before


@pytest.mark.parametrize("loads", [True, False])
def test_a_wheels_build_is_taken_if_it_loads(project, monkeypatch, loads):
    def open_library(path):
        if path == str(Shim().packaged) and not loads:
            raise OSError("undefined symbol")
        return path

    monkeypatch.setattr(shim, "_library", None)
    monkeypatch.setattr(shim.ctypes, "CDLL", open_library)
    assert shim.load.__wrapped__() == (Shim().packaged if loads else Shim().cached())
    assert project.builds() == (0 if loads else 1)


def test_another_checkout_shares_the_build(project, monkeypatch):
    project.build()
    monkeypatch.setattr(build, "ROOT", project.root.rename(project.root.with_name("other")))
    assert not project.build()


def test_an_edit_during_a_build_is_not_taken_for_built(project):
    project.write("python/shim/one.cpp", f"//! echo // edited >{project.root}/python/shim/two.cpp\n")
    Shim().build()
    assert not Shim().cached()


@pytest.mark.parametrize("length", [0, 10, -1])
def test_a_torn_library_is_made_again(project, length):
    project.build()
    Shim().cached().write_bytes(Shim().cached().read_bytes()[:length])
    assert not Shim().cached()
    assert project.build()


def test_old_builds_are_removed(project, monkeypatch):
    monkeypatch.setattr(build_cache, "KEPT", 1)
    project.build()
    os.utime(Shim().cached(), (0, 0))
    abandoned = build_cache.folder() / "killed.tmp"
    abandoned.mkdir()
    os.utime(abandoned, (0, 0))
    project.write("src/core/deep.h", "// edited\n")
    project.build()
    assert (cached("*.so"), cached("*.tmp")) == ([Shim().cached()], [])


@pytest.mark.parametrize("variable", ["CXX", "PATH"])
def test_a_compiler_is_needed_only_to_build(project, monkeypatch, variable):
    project.build()
    monkeypatch.delenv("CXX")
    monkeypatch.setenv(variable, str(project.root / "nothing"))
    assert not project.build()
    project.write("src/core/deep.h", "// edited\n")
    with pytest.raises(RuntimeError, match=r"needs a C\+\+20 compiler.*apt install g\+\+"):
        Shim().build()


def test_a_failure_shows_the_compilers_words(project):
    project.write("python/shim/two.cpp", '#include "shared.h"\n//! echo no such member >&2; exit 3\n')
    with pytest.raises(RuntimeError, match=r"(?s)status 3.*no such member.*failure\.log.*CXX"):
        project.build()
    assert "no such member" in cached("failure.log")[0].read_text()
    assert not Shim().cached()


@pytest.mark.parametrize("variable", ["XDG_CACHE_HOME", "HOME"])
def test_a_cache_that_cannot_be_written_gives_way_to_a_temporary_one(project, monkeypatch, tmp_path, variable):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv(variable, str(project.compiler))
    assert project.build()
    assert Shim().cached().parent == tmp_path / f"torch-weft-{os.getuid()}"
    assert not project.build()


def test_a_temporary_cache_that_others_can_write_is_not_used(project, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.compiler))
    Shim().build().parent.chmod(0o777)
    assert not Shim().cached()
    with pytest.raises(RuntimeError, match=r"not this user's alone.*Set XDG_CACHE_HOME"):
        Shim().build()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_ctrl_c_ends_the_compiler_and_leaves_nothing_half_made(project):
    child = project.root / "child"
    project.write("python/shim/one.cpp", f"//! sleep 300 & echo $! >{child}; wait\n")

    def press_ctrl_c():
        wait_for(lambda: child.exists() and child.read_text())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(press_ctrl_c)
            Shim().build()
    finally:
        signal.signal(signal.SIGINT, previous)
    wait_for(lambda: not is_running(int(child.read_text())))
    assert not cached("*.tmp") and not cached("*.so")
    project.write("python/shim/one.cpp", "")
    assert project.build()


def test_two_processes_build_it_once(project):
    go = project.root / "go"
    project.write("python/shim/one.cpp", f"//! until [ -e {go} ]; do sleep 0.05; done\n")
    script = f"import torch_weft._device.build as b; b.ROOT = b.Path({str(project.root)!r}); print(b.Shim().build())"
    with ThreadPoolExecutor() as pool:
        ours = pool.submit(Shim().build)
        theirs = pool.submit(subprocess.check_output, [sys.executable, "-c", script], text=True, timeout=300)
        try:
            wait_for(lambda: len(cached("*.tmp")) == 2)
        finally:
            go.touch()
    assert str(ours.result()) == theirs.result().strip()
    assert project.builds() == 1 and Shim().cached()
