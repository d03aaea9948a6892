"""Loads the device's shim, and calls the functions of python/shim/exports.h."""

import contextlib
import ctypes
import functools
from pathlib import Path
from typing import Any

from .build import Shim

_library: ctypes.CDLL | None = None


@functools.cache
def load() -> Path:
    """The wheel's build if it has one for this PyTorch, or else this machine's."""
    global _library
    shim = Shim()
    # It is missing, or this PyTorch was built from the same release in some other way.
    with contextlib.suppress(OSError):
        _library = ctypes.CDLL(str(shim.packaged))
        return shim.packaged
    path = shim.build()
    try:
        _library = ctypes.CDLL(str(path))
    except OSError as error:
        raise RuntimeError(
            f"The weft device could not be loaded ({error}). Remove {path.parent} to have it built again, with the "
            "system's own compiler in CXX if another one built it. In a checkout, run `make build` first."
        ) from error
    return path


def call(name: str, *arguments: Any, results: tuple[Any, ...] = ()) -> list[Any]:
    """Calls weft_device_`name`. `results` are the C types that its last parameters point to."""
    function = getattr(_library, f"weft_device_{name}")
    function.restype = ctypes.c_char_p
    cells = [result() for result in results]
    if (message := function(*arguments, *map(ctypes.byref, cells))) is not None:
        raise RuntimeError(message.decode(errors="replace"))
    return [cell.value for cell in cells]
