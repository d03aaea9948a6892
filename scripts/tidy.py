"""Runs clang-tidy on the project's C++, and skips each file that has passed before with the same text and headers."""

import argparse
import concurrent.futures
import functools
import hashlib
import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)
# Options of GCC's that Clang refuses or warns of.
GCC_ONLY = re.compile(r" -(Wno-maybe-uninitialized|fno-semantic-interposition|mtls-dialect=\S+)")


def commands(build: Path) -> dict[Path, dict[str, str]]:
    """One for each of the project's files: a kernel is the same text for every vector target."""
    found: dict[Path, dict[str, str]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        path = Path(entry["file"]).resolve()
        is_ours = path.is_relative_to(ROOT) and path.relative_to(ROOT).parts[0] not in (".venv", "build")
        if is_ours and (path not in found or "HWY_AVX2" in entry["command"]):
            found[path] = {**entry, "command": GCC_ONLY.sub("", entry["command"])}
    return found


@functools.cache
def included_by(path: Path) -> list[Path]:
    names = INCLUDE.findall(path.read_text())
    candidates = [folder / name for name in names for folder in (path.parent, ROOT / "src", ROOT / "tests/cpp")]
    return [candidate.resolve() for candidate in candidates if candidate.is_file()]


def digest(path: Path, settings: str) -> str:
    files = [path]
    for file in files:
        files += [header for header in included_by(file) if header not in files]
    return hashlib.sha256(b"\0".join([settings.encode(), *(file.read_bytes() for file in files)])).hexdigest()


def main() -> int | str:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured build folder")
    parser.add_argument("files", type=Path, nargs="*", help="by default, all")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()

    entries = commands(arguments.build)
    folder = arguments.build / "tidy"
    folder.mkdir(exist_ok=True)
    (folder / "compile_commands.json").write_text(json.dumps(list(entries.values())))
    settings = subprocess.check_output(["clang-tidy", "--version"], text=True) + (ROOT / ".clang-tidy").read_text()
    paths = [path.resolve() for path in arguments.files] or list(entries)
    marks = {path: folder / digest(path, settings + entries[path]["command"]) for path in paths}
    stale = [path for path in paths if not marks[path].exists()]

    def passes(path: Path) -> bool:
        done = subprocess.run(["clang-tidy", "--quiet", "-p", folder, path], capture_output=True, text=True)
        if done.returncode == 0:
            marks[path].touch()
        else:
            print(done.stdout or done.stderr, flush=True)
        return done.returncode == 0

    print(f"clang-tidy: checking {len(stale)} of {len(paths)} files", flush=True)
    with concurrent.futures.ThreadPoolExecutor(arguments.jobs) as pool:
        failures = list(pool.map(passes, stale)).count(False)
    return f"clang-tidy: {failures} files failed" if failures else 0


if __name__ == "__main__":
    sys.exit(main())
