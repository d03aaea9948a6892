"""Runs clang-tidy on the project's C++.

Most of clang-tidy's time goes on system headers, so the files of a folder are checked as one. A file that has passed
before with the same text, headers and settings, in any checkout, is skipped.
"""

import argparse
import collections
import concurrent.futures
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CONFIG = ROOT / ".clang-tidy"
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "weft-tidy"
INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)
# The input and output, and those of GCC's options that Clang refuses or warns of.
UNWANTED = re.compile(r" -(o .*|Wno-maybe-uninitialized|fno-semantic-interposition|fsched\S+|mtls-dialect=\S+)")
SHIM = ROOT / "python/shim"
# PyTorch's headers declare a Tensor that they never define, which that check takes for Weft's.
SHIM_SETTINGS = ("--header-filter=/python/shim/", "--checks=-bugprone-forward-declaration-namespace")


def options_by_file(build: Path) -> dict[Path, str]:
    """Once for each of the project's files: a kernel is the same text for every vector target."""
    found: dict[Path, str] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        path = Path(entry["file"]).resolve()
        is_ours = path.is_relative_to(ROOT) and path.relative_to(ROOT).parts[0] not in (".venv", "build")
        if is_ours and (path not in found or "HWY_AVX3" in entry["command"]):
            found[path] = UNWANTED.sub("", entry["command"]).partition(" ")[2]
    return found


def device_options() -> dict[Path, str]:
    """The package builds the device's shim, so CMake does not know of it."""
    sys.path.insert(0, str(ROOT / "python"))
    from torch_weft._device.build import compile_options

    options = UNWANTED.sub("", shlex.join(compile_options(ROOT)))
    return dict.fromkeys(SHIM.glob("*.cpp"), f"{options} -Wall -Wextra -Wno-missing-field-initializers")


@functools.cache
def included_by(path: Path) -> list[Path]:
    names = INCLUDE.findall(path.read_text())
    folders = (path.parent, ROOT / "include", ROOT / "src", ROOT / "python/bindings", ROOT / "tests/cpp")
    candidates = [folder / name for name in names for folder in folders]
    return [candidate.resolve() for candidate in candidates if candidate.is_file()]


def digest(path: Path, settings: str) -> str:
    files = [path]
    for file in files:
        files += [header for header in included_by(file) if header not in files]
    texts = [settings.replace(str(ROOT), "").encode(), *(file.read_bytes() for file in files)]
    return hashlib.sha256(b"\0".join(texts)).hexdigest()


def complaints(paths: list[Path], options: str) -> str:
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as joined:
        joined.writelines(f'#include "{path}"\n' for path in paths)
        joined.flush()
        settings = [f"--config-file={CONFIG}", *(SHIM_SETTINGS if paths[0].parent == SHIM else ())]
        command = ["clang-tidy", "--quiet", *settings, joined.name, "--", *shlex.split(options)]
        done = subprocess.run(command, capture_output=True, text=True)
    return "" if done.returncode == 0 else done.stdout or done.stderr or f"exit status {done.returncode}"


def main() -> int | str:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("build", type=Path, help="a configured build folder")
    parser.add_argument("paths", type=Path, nargs="*", default=[ROOT], help="files or folders; by default, all")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()

    options = options_by_file(arguments.build) | device_options()
    paths = [path for path in sorted(options) if any(path.is_relative_to(given.resolve()) for given in arguments.paths)]
    if not paths:
        parser.error(f"{arguments.build} compiles nothing in {', '.join(map(str, arguments.paths))}")
    version = subprocess.check_output(["clang-tidy", "--version"], text=True).partition("Host CPU")[0]
    marks = {path: PASSED / digest(path, version + CONFIG.read_text() + options[path]) for path in paths}
    PASSED.mkdir(parents=True, exist_ok=True)
    groups = collections.defaultdict(list)
    for path in paths:
        if not marks[path].exists():
            is_program = "int main(" in path.read_text()
            groups[path if is_program else path.parent, options[path]].append(path)

    def passes(group: list[Path]) -> bool:
        if found := complaints(group, options[group[0]]):
            print(found, flush=True)
            return False
        for path in group:
            marks[path].touch()
        return True

    print(f"clang-tidy: checking {sum(map(len, groups.values()))} of {len(paths)} files", flush=True)
    with concurrent.futures.ThreadPoolExecutor(arguments.jobs) as pool:
        failures = list(pool.map(passes, sorted(groups.values(), key=len, reverse=True))).count(False)
    return f"clang-tidy: {failures} folders failed" if failures else 0


if __name__ == "__main__":
    sys.exit(main())
