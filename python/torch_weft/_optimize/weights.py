"""What is folded and packed from one model's weights. All its traces share it, so each weight is packed once."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import _native
from .._compat import version_of
from .._compile.frozen import watch_optimizers


class SharedConstants:
    def __init__(self) -> None:
        self.constants = _native.FrozenConstants()
        self._names: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]
        self._stamps: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]
        self._counter = itertools.count()
        self._lock = threading.Lock()

    def name_of(self, weight: torch.Tensor) -> int:
        with self._lock:
            if weight not in self._names:
                self._names[weight] = next(self._counter)
            return self._names[weight]  # type: ignore[no-any-return]

    def for_weights(self, weights: Sequence[torch.Tensor]) -> _native.FrozenConstants:
        """They start afresh if one of these has changed since any trace last read it."""
        watch_optimizers()[id(self)] = self
        with self._lock:
            for weight in weights:
                stamp = (version_of(weight), _native.fingerprint(weight), weight.data_ptr(), weight.stride())
                if self._stamps.setdefault(weight, stamp) != stamp:
                    self._stamps[weight] = stamp
                    self.forget()
            return self.constants

    def forget(self) -> None:
        self.constants = _native.FrozenConstants()

    def forget_readers_of(self, storages: set[int]) -> None:
        if any(id(weight.untyped_storage()) in storages for weight in list(self._stamps.keys())):
            self.forget()


class Weights:
    """Those that one trace reads. A parameter can get new values, or another dtype, and stay the same object."""

    def __init__(
        self,
        tensors: list[torch.Tensor],
        patterns: list[_native.TensorPattern],
        frozen: list[torch.Tensor],
        shared: SharedConstants | None,
    ) -> None:
        self._tensors, self._frozen, self._shared = tensors, frozen, shared
        self._patterns = _native.TensorPatterns(patterns, 0)
        self._has_versions = bool(frozen) and not any(tensor.is_inference() for tensor in tensors)
        self._identity = b""
        self._constants: _native.FrozenConstants | None = None

    def are_as_traced(self) -> bool:
        try:
            identity = _native.identity(self._tensors, self._has_versions, bool(self._frozen))
        except (RuntimeError, BufferError):  # it has moved to the meta device, say
            return False
        if identity != self._identity:
            if self._patterns.match(self._tensors) is None:
                return False
            self._identity, self._constants = identity, None
        return True

    def constants(self) -> _native.FrozenConstants | None:
        """For a call that has just found them as traced."""
        constants = self._constants
        if self._shared is not None and constants is not self._shared.constants:
            constants = self._constants = self._shared.for_weights(self._frozen)
        return constants
