"""A bounded folder of libraries, named by the hash of their inputs and shared by all processes of a user."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

KEPT = 16
# After this long, what a killed build left behind is surely nobody's.
_ABANDONED_SECONDS = 24 * 3600
_SEAL_BYTES = hashlib.sha256().digest_size


def _home_folder() -> Path | None:
    base = os.environ.get("XDG_CACHE_HOME", "")
    path = Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache")) / "torch-weft"
    return path if path.is_absolute() else None


def _temporary_folder() -> Path:
    return Path(tempfile.gettempdir()) / f"torch-weft-{os.getuid()}"


def _is_private(path: Path) -> bool:
    """Anyone can make a folder of that name, and what is in it gets run."""
    status = path.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and status.st_mode & 0o077 == 0


def folder() -> Path:
    """Where new libraries go: the user's cache, or a temporary folder if that cannot be written."""
    if path := _home_folder():
        with contextlib.suppress(OSError):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(path, os.W_OK | os.X_OK):
                return path
    path = _temporary_folder()
    path.mkdir(mode=0o700, exist_ok=True)
    if not _is_private(path):
        raise PermissionError(f"the cache cannot be written, and {path} is not this user's alone")
    return path


def find(name: str) -> Path | None:
    if (home := _home_folder()) and _has(home / name):
        return home / name
    with contextlib.suppress(OSError):
        if _is_private(path := _temporary_folder()) and _has(path / name):
            return path / name
    return None


def _has(library: Path) -> bool:
    """Whether it is there and whole, since loading a torn one ends the process. Counts as a use."""
    try:
        data = library.read_bytes()
    except OSError:
        return False
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(library)
    return hashlib.sha256(data[:-_SEAL_BYTES]).digest() == data[-_SEAL_BYTES:]


def store(made: Path, library: Path) -> None:
    """Moves a file in from a workshop, with its hash at its end, where the loader does not look."""
    seal = hashlib.sha256(made.read_bytes()).digest()
    with made.open("ab") as file:
        file.write(seal)
    made.replace(library)


@contextlib.contextmanager
def claim(library: Path) -> Iterator[None]:
    """Waits while another process makes the same library. It only saves work: two that do so do each other no harm."""
    with library.with_suffix(".lock").open("ab") as file:
        with contextlib.suppress(OSError):  # a file system without locks
            fcntl.lockf(file, fcntl.LOCK_EX)
        yield


def workshop() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(suffix=".tmp", dir=folder(), ignore_cleanup_errors=True)


def prune() -> None:
    """Keeps the most recently used libraries. A process that has loaded another is not disturbed."""
    ages = {}
    for path in folder().iterdir():
        with contextlib.suppress(OSError):
            ages[path] = time.time() - path.stat().st_mtime
    libraries = sorted((path for path in ages if path.suffix == ".so"), key=ages.__getitem__)
    abandoned = [path for path in ages if path.suffix in (".tmp", ".lock") and ages[path] > _ABANDONED_SECONDS]
    for path in (*libraries[KEPT:], *abandoned):
        with contextlib.suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
