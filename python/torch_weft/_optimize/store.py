"""Keeps templates in memory, and between processes in one SQLite file, which sees to torn writes and other writers."""

import contextlib
import functools
import hashlib
import json
import sqlite3
import time
import zlib
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import _native
from .._device.build_cache import folder
from .graph import Meta
from .sizes import Polynomial, holds
from .templates import Built, Ref, Step, Template

_FILE = "templates.sqlite"
MOST_IN_MEMORY = 4096
MOST_ON_DISK = 20000
_TUPLES: dict[str, Any] = {kind.__name__: kind for kind in (Meta, Ref, Step, Built)}

_known: dict[Hashable, list[Template]] = {}


def forget() -> None:
    _known.clear()


@functools.cache
def _versions() -> bytes:
    """Of all the code that makes a template."""
    package = Path(__file__).parent.parent
    sources = [*sorted(package.glob("_optimize/*.py")), package / "_quantized.py", package / "_compile/importer.py"]
    versions = [torch.__version__, torch.version.git_version, _native.version, *_native.op_names()]
    return hashlib.sha256(b"".join([repr(versions).encode(), *map(Path.read_bytes, sources)])).digest()


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, tuple):
        return {type(value).__name__: list(map(_plain, value))}
    if isinstance(value, dict):
        return {"dict": [[_plain(key), _plain(item)] for key, item in value.items()]}
    if isinstance(value, Polynomial):
        return {"Polynomial": _plain(value.terms)}
    return {"dtype": str(value).removeprefix("torch.")} if isinstance(value, torch.dtype) else value


def _revived(record: dict[str, Any]) -> Any:
    ((kind, items),) = record.items()
    if kind in _TUPLES:
        return _TUPLES[kind](*items)
    makers: dict[str, Any] = {"tuple": tuple, "dict": dict, "Polynomial": Polynomial.of}
    return getattr(torch, items) if kind == "dtype" else makers[kind](items)


class Templates:
    """For one trace. A cache that cannot be read or written only costs time."""

    def __init__(self) -> None:
        self._connection: sqlite3.Connection | None = None
        self._used: dict[bytes, list[Template]] = {}

    def find(
        self, key: Hashable, name: Callable[[], str], values: Sequence[int], make: Callable[[], Template]
    ) -> Template:
        """`name` spells the key for other processes. The result's conditions hold for the symbols' `values`."""
        for template in _known.get(key, ()):
            if all(holds(condition, values) for condition in template.conditions):
                return template
        if len(_known) >= MOST_IN_MEMORY:
            forget()
        digest = hashlib.sha256(_versions() + name().encode()).digest()
        variants = _known[key] = _known.get(key) or self._read(digest)
        fitting = (each for each in variants if all(holds(condition, values) for condition in each.conditions))
        if (found := next(fitting, None)) is None:
            found = make()
            variants[:] = [found, *variants[:15]]
        self._used[digest] = variants
        return found

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error, OSError):
            if self._used:
                with self._database() as database:
                    rows = [(digest, self._packed(digest), time.time()) for digest in self._used]
                    database.executemany("INSERT OR REPLACE INTO templates VALUES (?, ?, ?)", rows)
                    latest = "SELECT key FROM templates ORDER BY used DESC LIMIT -1 OFFSET ?"
                    database.execute(f"DELETE FROM templates WHERE key IN ({latest})", (MOST_ON_DISK,))
        if self._connection is not None:
            self._connection.close()

    def _database(self) -> sqlite3.Connection:
        if self._connection is None:
            self._connection = sqlite3.connect(folder() / _FILE, timeout=1)
            self._connection.execute("PRAGMA synchronous = OFF")  # each row has a checksum
            self._connection.execute(
                "CREATE TABLE IF NOT EXISTS templates (key BLOB PRIMARY KEY, data BLOB, used REAL)"
            )
        return self._connection

    def _packed(self, digest: bytes) -> bytes:
        variants = [[each.conditions, each.steps, each.result] for each in self._used[digest]]
        return zlib.compress(digest + json.dumps(_plain(variants)).encode(), 1)

    def _read(self, digest: bytes) -> list[Template]:
        try:
            row = self._database().execute("SELECT data FROM templates WHERE key = ?", (digest,)).fetchone()
            data = zlib.decompress(row[0]) if row else b""
        except (sqlite3.OperationalError, OSError, zlib.error, TypeError):
            return []
        except sqlite3.DatabaseError:  # the file is damaged
            if self._connection is not None:
                self._connection.close()
            self._connection = None
            with contextlib.suppress(OSError):
                (folder() / _FILE).unlink()
            return []
        if not data.startswith(digest):
            return []
        return [Template(*each) for each in json.loads(data[len(digest) :], object_hook=_revived)]
