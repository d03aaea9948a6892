"""`torch.weft`, whose names mean what those of `torch.cuda` do."""

import contextlib as _contextlib
import ctypes as _ctypes
import struct as _struct
import typing as _typing

import torch as _torch

from . import shim as _shim

__all__ = [
    "Event",
    "Stream",
    "current_device",
    "current_stream",
    "device",
    "device_count",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_rng_state",
    "initial_seed",
    "is_available",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "memory_allocated",
    "memory_reserved",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "stream",
    "synchronize",
]

# None, or a device without an index, is this thread's current one.
_Device: _typing.TypeAlias = _torch.device | str | int | None

# A generator's seed and offset.
_STATE = _struct.Struct("=QQ")
# Without this, torch.utils.checkpoint does not replay the generator.
_initialized = True


def _index(device: _Device) -> int:
    index = device
    if isinstance(device, (str, _torch.device)):
        parsed = _torch.device(device)
        if parsed.type != "weft":
            raise ValueError(f"got the device {parsed}, expected a weft device")
        index = parsed.index
    if index is None:
        return current_device()
    if not isinstance(index, int):
        raise TypeError(f"got {device!r}, expected a weft device or its index")
    if not 0 <= index < device_count():
        raise ValueError(f"got the weft device {index}, expected one from 0 to {device_count() - 1}")
    return index


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    """PyTorch asks before it seeds the generators, which lie on the host and so work in any child."""
    return False


def device_count() -> int:
    return _shim.call("count", results=(_ctypes.c_int,))[0]


def current_device() -> int:
    return _shim.call("current", results=(_ctypes.c_int,))[0]


def set_device(device: _Device) -> None:
    _shim.call("set_current", _index(device))


class device:
    """A context in which this thread has another current device. None or a negative index changes nothing."""

    def __init__(self, device: _Device) -> None:
        self._index = None if (isinstance(device, int) and device < 0) or device is None else _index(device)
        self._previous: list[int] = []

    def __enter__(self) -> None:
        self._previous.append(current_device())
        set_device(self._index)

    def __exit__(self, *_: object) -> None:
        set_device(self._previous.pop())


def get_device_name(device: _Device = None) -> str:
    _, description = _shim.call("describe", _index(device), results=(_ctypes.c_char_p, _ctypes.c_char_p))
    return description.decode(errors="replace")


def current_stream(device: _Device = None) -> _torch.Stream:
    """Each device has one."""
    return _torch.accelerator.current_stream(_index(device))


def Stream(device: _Device = None, priority: int = 0) -> _torch.Stream:
    """The device's one stream again."""
    return current_stream(device)


def stream(stream: _torch.Stream | None) -> _contextlib.AbstractContextManager[object]:
    return _contextlib.nullcontext() if stream is None else device(stream.device)


def Event(enable_timing: bool = False) -> _torch.Event:
    return _torch.Event(_torch.device("weft", current_device()), enable_timing=enable_timing)


def synchronize(device: _Device = None) -> None:
    """Waits for the device's queued work, and raises the first error that it met."""
    _shim.call("synchronize", _index(device))


def get_amp_supported_dtype() -> list[_torch.dtype]:
    return [_torch.float16, _torch.bfloat16]


def empty_cache() -> None:
    """Drops every plan, and hands every device's free memory back."""
    _shim.call("empty_cache")


def _memory(device: _Device) -> list[int]:
    return _shim.call("memory", _index(device), results=(_ctypes.c_int64, _ctypes.c_int64, _ctypes.c_int64))


def memory_allocated(device: _Device = None) -> int:
    return _memory(device)[0]


def max_memory_allocated(device: _Device = None) -> int:
    return _memory(device)[1]


def memory_reserved(device: _Device = None) -> int:
    return _memory(device)[2]


def reset_peak_memory_stats(device: _Device = None) -> None:
    _shim.call("reset_peak_memory", _index(device))


def _get_state(device: _Device) -> list[int]:
    return _shim.call("get_random_state", _index(device), results=(_ctypes.c_uint64, _ctypes.c_uint64))


def _set_state(device: _Device, seed: int, offset: int = 0) -> None:
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"got the seed {seed}, expected one that fits in 64 bits")
    _shim.call("set_random_state", _index(device), _ctypes.c_uint64(seed), _ctypes.c_uint64(offset))


def manual_seed(seed: int) -> None:
    _set_state(None, int(seed))


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        _set_state(index, int(seed))


def seed() -> None:
    manual_seed(_torch.Generator().seed())


def seed_all() -> None:
    manual_seed_all(_torch.Generator().seed())


def initial_seed() -> int:
    return _get_state(None)[0]


def get_rng_state(device: _Device = None) -> _torch.Tensor:
    return _torch.tensor(list(_STATE.pack(*_get_state(device))), dtype=_torch.uint8, device="cpu")


def set_rng_state(new_state: _torch.Tensor, device: _Device = None) -> None:
    if new_state.dtype != _torch.uint8 or new_state.shape != (_STATE.size,):
        raise ValueError(
            f"got a {new_state.dtype} state of sizes {list(new_state.shape)}, expected the {_STATE.size} bytes "
            "that torch.weft.get_rng_state() gives"
        )
    _set_state(device, *_STATE.unpack(bytes(new_state.tolist())))
