"""Builds the tests and an installed package from what the machine has, and from .gpu-kit if that was gathered."""

import ctypes.util
import os
import platform
import re
import shutil
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from .jobs import Job

ROOT = Path(__file__).resolve().parents[2]
KIT = ROOT / ".gpu-kit"
EMULATOR = "tests/cpp/libweft_cuda_emulator.so"  # in a build folder

Need = Literal["GPU", "C++ tests", "weft device"]


class Build:
    def __init__(self, folder: Path, scratch: Path, emulator: Path | None) -> None:
        """With `emulator`, every job takes that library for all of NVIDIA's."""
        self.tests = folder / "tests/cpp/weft_tests"
        self.is_emulated = emulator is not None
        self._folder = folder
        self._site = scratch / "site"
        self._environment = {
            **os.environ,
            **_library_settings(),
            "PYTHONPATH": _path_list(self._site, ROOT / "bench", KIT / "python", os.environ.get("PYTHONPATH")),
            "PYTHONUNBUFFERED": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
            "WEFT_CUDA_LIBRARY": str(emulator or ""),
            "WEFT_FALLBACK": "error",
        }

    def job(self, name: str, command: list[object], **settings: str) -> Job:
        """One that finds this build's package."""
        return Job(name, command, {**self._environment, **settings})

    def jobs(self, needs: Collection[Need], cores: int) -> list[Job]:
        """To run in turn. The package is installed apart, so that the checkout's own stays as it is."""
        self._lay_out_python_files()
        targets = ["_native"]
        targets += ["weft_tests"] if "C++ tests" in needs else []
        targets += ["weft_cuda_emulator"] if self.is_emulated else []
        commands: dict[str, list[object]] = {
            "configure": ["-S", ROOT, "-B", self._folder, *self._options()],
            "compile": ["--build", self._folder, "-j", cores, "--target", *targets],
            "install": ["--install", self._folder, "--component", "python", "--prefix", self._site],
        }
        jobs = [self.job(name, ["cmake", *words]) for name, words in commands.items()]
        if "weft device" in needs:
            jobs.append(self.job("build the weft device", [sys.executable, "-m", "torch_weft", "build-device"]))
        return jobs

    def _options(self) -> list[str]:
        if any((self._folder / name).exists() for name in ("build.ninja", "Makefile")):
            return []
        settings: dict[str, object] = {
            "WEFT_PYTHON": "ON",
            "WEFT_TESTS": "ON",
            "WEFT_TARGETS": _best_vector_target(),
            "Python_EXECUTABLE": sys.executable,
        }
        if KIT.is_dir():
            settings["HIGHWAY_INCLUDE_DIR"] = settings["JSON_INCLUDE_DIR"] = KIT / "include"
            settings["WEFT_GTEST_SOURCE"] = KIT / "googletest"
        return [*(["-GNinja"] if shutil.which("ninja") else []), *(f"-D{k}={v}" for k, v in settings.items())]

    def _lay_out_python_files(self) -> None:
        built = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(ROOT / "python/torch_weft", self._site / "torch_weft", ignore=built)
        # torch.compile finds the back end by its entry point.
        tables = re.findall(r"^\[project\.entry-points\.(.+)]\n(.+)", (ROOT / "pyproject.toml").read_text(), re.M)
        information = self._site / "torch_weft-0.dist-info"
        information.mkdir()
        (information / "METADATA").write_text("Metadata-Version: 2.1\nName: torch-weft\nVersion: 0\n")
        entries = "".join(f"[{group}]\n{entry}\n" for group, entry in tables)
        (information / "entry_points.txt").write_text(entries.replace('"', ""))


def _best_vector_target() -> str:
    """The one that a whole build would choose here. The others would only take time."""
    if platform.machine() != "x86_64":
        return "NEON"
    features = set(Path("/proc/cpuinfo").read_text().split())
    if features >= {"avx512f", "avx512vl", "avx512dq", "avx512bw"}:
        return "AVX3"
    return "AVX2" if features >= {"avx2", "fma", "bmi2"} else "SSSE3"


def _path_list(*paths: object) -> str:
    return os.pathsep.join(str(path) for path in paths if path)


def _library_settings() -> dict[str, str]:
    """Puts PyTorch's own NVIDIA libraries first, so that the C++ tests find them, and no toolkit's replace them."""
    folders = [folder for site in sys.path for folder in sorted(Path(site).glob("nvidia/*/lib"))]
    folders += map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)))
    settings = {}
    if KIT.is_dir():
        if ctypes.util.find_library("OpenCL") is None:
            folders.append(KIT / "opencl" / platform.machine())
        if "OCL_ICD_VENDORS" not in os.environ and not any(Path("/etc/OpenCL/vendors").glob("*.icd")):
            settings["OCL_ICD_VENDORS"] = f"{KIT / 'opencl'}/"
    return {**settings, "LD_LIBRARY_PATH": _path_list(*folders)}
