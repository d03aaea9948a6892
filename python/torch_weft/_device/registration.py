"""Makes `weft` one of PyTorch's devices."""

import ctypes
import os
import threading

import torch

from .._compat import outside_device_name, register_device_module
from . import adapters, collectives, data_parallel, libraries, module, recurrent, shim

_UNNAMED = "privateuseone"
_lock = threading.RLock()
_is_registered = False


def register() -> None:
    global _is_registered
    with _lock:
        if _is_registered:
            return
        name = outside_device_name()
        if name not in (_UNNAMED, "weft") or hasattr(torch, _UNNAMED):
            raise RuntimeError(
                f"PyTorch has room for one device from outside, and {name!r} has it. Use the weft device in a process "
                'that does not load that one, or use torch.compile(backend="weft") on CPU tensors.'
            )
        # These come first because they can fail, and nothing after them can be undone.
        shim.load()
        shim.call("count", results=(ctypes.c_int,))

        if name == _UNNAMED:
            torch.utils.rename_privateuse1_backend("weft")
        if not hasattr(torch, "weft"):
            register_device_module("weft", module)
            torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
        shim.call("register")
        # torch.manual_seed could not reach the device until now. Without one, the CPU's seed is a random one.
        module.manual_seed_all(torch.initial_seed())
        adapters.register()
        data_parallel.register()
        collectives.register()
        recurrent.register()
        libraries.register()
        _is_registered = True


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # the thread that held it may not be in the child


os.register_at_fork(after_in_child=_after_fork)
