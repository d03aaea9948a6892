"""Makes `weft` one of PyTorch's devices."""

import ctypes
import os
import threading

import torch

from . import _adapters, _collectives, _data_parallel, _device_module, _shim

_UNNAMED = "privateuseone"
_lock = threading.RLock()
_is_registered = False


def register() -> None:
    global _is_registered
    with _lock:
        if _is_registered:
            return
        name = torch._C._get_privateuse1_backend_name()
        if name not in (_UNNAMED, "weft") or hasattr(torch, _UNNAMED):
            raise RuntimeError(
                f"PyTorch has room for one device from outside, and {name!r} has it. Use the weft device in a process "
                'that does not load that one, or use torch.compile(backend="weft") on CPU tensors.'
            )
        # These come first because they can fail, and nothing after them can be undone.
        _shim.load()
        _shim.call("count", results=(ctypes.c_int,))

        if name == _UNNAMED:
            torch.utils.rename_privateuse1_backend("weft")
        if not hasattr(torch, "weft"):
            torch._register_device_module("weft", _device_module)
            torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
        _shim.call("register")
        # torch.manual_seed could not reach the device until now. Without one, the CPU's seed is a random one.
        _device_module.manual_seed_all(torch.initial_seed())
        _adapters.register()
        _data_parallel.register()
        _collectives.register()
        _is_registered = True


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # the thread that held it may not be in the child


os.register_at_fork(after_in_child=_after_fork)
