"""Keeps folded and packed weights for as long as the memory that they were made from lives.

Models of one class share a compiled graph, and a new model may get a dead one's addresses, so neither the graph nor
an address can own them.
"""

import dataclasses
import threading
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from . import _native


@dataclasses.dataclass
class _Entry:
    constants: _native.FrozenConstants
    versions: list[int]
    watchers: list[weakref.ref[torch.UntypedStorage]]
    identity: bytes = b""


class FrozenWeights:
    """The constants of one segment, for each set of weights that it has been called with."""

    def __init__(self, segment: _native.Segment, slots: list[int]) -> None:
        self._segment = segment
        self._slots = slots
        self._has_versions = False
        self._by_storage: dict[Hashable, _Entry] = {}
        # The quick way there, while the weights are the same Python objects as in the last call.
        self._by_identity: dict[bytes, _Entry] = {}
        self._lock = threading.RLock()

    def constants(self, slots: list[Any]) -> _native.FrozenConstants:
        entry = self._by_identity.get(self._segment.frozen_identity(slots, self._has_versions))
        if entry is None:
            with self._lock:
                entry = self._find(slots)
        return entry.constants

    def _find(self, slots: list[Any]) -> _Entry:
        weights: list[torch.Tensor] = [slots[slot] for slot in self._slots]
        storages = [weight.untyped_storage() for weight in weights]
        key = (*map(id, storages), *((weight.data_ptr(), weight.shape, weight.stride()) for weight in weights))
        # A broken promise that PyTorch has recorded, such as an optimizer's step, is cheap to notice.
        self._has_versions = not any(weight.is_inference() for weight in weights)
        versions = [weight._version for weight in weights] if self._has_versions else []

        entry = self._forget(key)
        if entry is None or entry.versions != versions:
            owner = weakref.ref(self)

            def on_death(_: object) -> None:
                if (alive := owner()) is not None:
                    alive._forget(key)

            entry = _Entry(
                _native.FrozenConstants(), versions, [weakref.ref(storage, on_death) for storage in storages]
            )
        entry.identity = self._segment.frozen_identity(slots, self._has_versions)
        self._by_storage[key] = self._by_identity[entry.identity] = entry
        return entry

    def _forget(self, key: Hashable) -> _Entry | None:
        entry = self._by_storage.pop(key, None)
        if entry is not None:
            self._by_identity.pop(entry.identity, None)
        return entry
