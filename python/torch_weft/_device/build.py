"""Builds the device's shim, the C++ that has to match the installed PyTorch. A wheel has it built for two versions."""

import contextlib
import hashlib
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .. import _native
from . import build_cache

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the part of the checkout that the shim is made from.
ROOT = _PACKAGE / "_sources" if (_PACKAGE / "_sources").is_dir() else _PACKAGE.parent.parent
_TORCH = Path(torch.__file__).resolve().parent
_INCLUDE_FOLDERS = ("include", "src", "python/bindings")
_TORCH_INCLUDE_FOLDERS = ("include", "include/torch/csrc/api/include")
_INCLUDE = re.compile(rb'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)
_LINK_FLAGS = ("-shared", "-lweft_private", "-lc10", "-ltorch_cpu", "-ldl", "-pthread")
# macOS needs neither: it binds within a library, and refuses an undefined name, by default.
_ELF_FLAGS = () if sys.platform == "darwin" else ("-fno-semantic-interposition",)
_ELF_LINK_FLAGS = () if sys.platform == "darwin" else ("-Wl,--no-undefined",)
PACKAGED = _PACKAGE / "_device" / "shims"
_SECONDS_PER_DOT = 3
_UNAFFECTED = 'torch.compile(backend="weft") works on CPU tensors without it.'


def _flags() -> list[str]:
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    return ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", *_ELF_FLAGS, "-pthread", abi]


def compile_options(root: Path = Path()) -> list[str]:
    ours = [f"-I{root / folder}" for folder in _INCLUDE_FOLDERS]
    return [*_flags(), *ours, *(f"-isystem{_TORCH / folder}" for folder in _TORCH_INCLUDE_FOLDERS)]


def _interface() -> tuple[object, ...]:
    """What decides the shim's ABI, besides its sources. The builds of a release for the CPU and for CUDA share it."""
    options = [path.read_bytes() for path in _TORCH.glob("include/torch/headeronly/macros/cmake_macros.h")]
    pytorch = (str(torch.__version__).partition("+")[0], torch.version.git_version, torch.version.debug, options)
    return pytorch, _native.version, sys.platform, platform.machine(), _flags(), _LINK_FLAGS


def _installation() -> tuple[object, ...]:
    """What else a local build depends on.

    It has no path in it, so equal installs share their builds, and not the compiler, which need not be there any more.
    """
    # The sizes tell apart two builds of PyTorch from one commit.
    sizes = [path.stat().st_size for name in ("libc10", "libtorch_cpu") for path in _TORCH.glob(f"lib/{name}.*")]
    return str(torch.__version__), sizes, platform.libc_ver()


def _file_name(*inputs: object) -> str:
    return f"device-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.so"


def _read_sources() -> dict[str, bytes]:
    """The shim's files and the headers of Weft's that they reach, by their paths from ROOT."""
    names = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("python/shim/*.cpp"))
    if not names:
        raise RuntimeError(f"The weft device's sources are not in {ROOT}; reinstall torch-weft. {_UNAFFECTED}")
    texts = {}
    for name in names:
        texts[name] = (ROOT / name).read_bytes()
        # What it shares with the extension module is compiled again, since that module's symbols are hidden.
        wanted = [Path(name).with_suffix(".cpp").name] if name.startswith("python/bindings/") else []
        for included in (*wanted, *map(os.fsdecode, _INCLUDE.findall(texts[name]))):
            places = (os.path.normpath(Path(base, included)) for base in (Path(name).parent, *_INCLUDE_FOLDERS))
            found = next((place for place in places if (ROOT / place).is_file()), None)
            if found is not None and found not in names:
                names.append(found)
    return texts


class Shim:
    """The sources as they are now. They are read once, so an edit during a build cannot be cached under the old key."""

    def __init__(self) -> None:
        self._texts = _read_sources()
        self._name = _file_name(_interface(), _installation(), self._texts)
        # Where a wheel has it, if it does.
        self.packaged = PACKAGED / _file_name(_interface(), self._texts)

    def cached(self) -> Path | None:
        return build_cache.find(self._name)

    def build(self) -> Path:
        """The library, built unless the cache has it."""
        if library := self.cached():
            return library
        compiler = _find_compiler()
        try:
            library = build_cache.folder() / self._name
            with _progress_line(), build_cache.workshop() as workshop, build_cache.claim(library):
                if not self.cached():
                    build_cache.store(self._make(compiler, Path(workshop)), library)
            build_cache.prune()
        except OSError as error:
            raise RuntimeError(
                f"The weft device could not be built ({error}). Set XDG_CACHE_HOME to a folder that can be written "
                f"to, and CXX to a compiler that runs. {_UNAFFECTED}"
            ) from error
        return library

    def _make(self, compiler: list[str], workshop: Path) -> Path:
        for name, text in self._texts.items():
            (workshop / name).parent.mkdir(parents=True, exist_ok=True)
            (workshop / name).write_bytes(text)
        # As one file, since most of the time goes on libtorch's headers.
        lines = [f'#include "{name}"\n' for name in self._texts if name.endswith(".cpp")]
        (workshop / "shim.cpp").write_text("".join(lines))
        launcher = ["ccache"] if shutil.which("ccache") and Path(compiler[0]).resolve().name != "ccache" else []
        _run([*launcher, *compiler, *compile_options(), "-c", "shim.cpp", "-o", "shim.o"], workshop)
        # With no run path, so that the libraries are found by name among those that the process has loaded.
        folders = [f"-L{_PACKAGE}", f"-L{_TORCH / 'lib'}"]
        _run([*compiler, "shim.o", *folders, *_ELF_LINK_FLAGS, *_LINK_FLAGS, "-o", "shim.so"], workshop)
        return workshop / "shim.so"


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name, *options in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(name):
            return [os.path.abspath(path), *options]
    problem = f"CXX is {os.environ['CXX']!r}, which was not found" if chosen else "none was found on PATH"
    raise RuntimeError(
        f"The weft device has to be built once for PyTorch {torch.__version__}. That needs a C++20 compiler, and "
        f"{problem}. Install one (such as `apt install g++`) or name it in CXX, then try again. {_UNAFFECTED}"
    )


def _say(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _progress_line() -> Iterator[None]:
    _say(f"Building the weft device, once for PyTorch {torch.__version__} ")
    start, outcome = time.monotonic(), "stopped"
    try:
        yield
        outcome = "done"
    finally:
        _say(f" {outcome} after {time.monotonic() - start:.0f} s\n")


def _run(command: list[str], workshop: Path) -> None:
    environment = {**os.environ, "TMPDIR": str(workshop)}
    environment.pop("LD_RUN_PATH", None)
    # In a group of its own, so that the compiler's children can be ended with it.
    apart: dict[str, Any] = {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}
    log = workshop / "failure.log"
    log.write_text(f"{shlex.join(command)}\n")
    with log.open("ab") as output:
        process = subprocess.Popen(
            command, cwd=workshop, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **apart
        )
    try:
        while process.returncode is None:
            try:
                process.wait(_SECONDS_PER_DOT)
            except subprocess.TimeoutExpired:
                _say(".")
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    if process.returncode != 0:
        shown = "".join(f"{line[:240]}\n" for line in log.read_text(errors="replace").splitlines()[1:60])
        raise RuntimeError(
            f"The weft device could not be built: the compiler exited with status {process.returncode}.\n{shown}"
            f"The command and all its output are in {log.replace(build_cache.folder() / log.name)}. It needs GCC 12, "
            f"Clang 14 or later, which CXX can name, about 2 GB of memory, and a torch-weft that supports PyTorch "
            f"{torch.__version__}. {_UNAFFECTED}"
        )
