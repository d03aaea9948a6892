"""Keeps folded and packed weights for as long as the memory that they were made from lives.

Models of one class share a compiled graph, and a new model may get a dead one's addresses, so neither the graph nor
an address can own them.

PyTorch counts most writes to a tensor, but not a fused optimizer's, a norm's to its running statistics, or one through
`.data` or NumPy. So each call also samples the weights' bytes, and an optimizer's step drops what it has made stale.
"""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _native
from .._compat import has_storage, version_of


@dataclasses.dataclass
class _Entry:
    constants: _native.FrozenConstants
    # Each weight's count of writes, and a hash of samples of its bytes.
    stamps: list[tuple[int, int]]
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

    def forget_readers_of(self, storages: set[int]) -> None:
        """`storages` are ids."""
        with self._lock:
            for key, entry in list(self._by_storage.items()):
                if any(id(watcher()) in storages for watcher in entry.watchers):
                    self.forget(key)

    def _find(self, slots: list[Any]) -> _Entry:
        weights: list[torch.Tensor] = [slots[slot] for slot in self._slots]
        storages = [weight.untyped_storage() for weight in weights]
        key = (*map(id, storages), *((weight.data_ptr(), weight.shape, weight.stride()) for weight in weights))
        self._has_versions = not any(weight.is_inference() for weight in weights)
        stamps = [(version_of(weight) if self._has_versions else 0, _native.fingerprint(weight)) for weight in weights]

        entry = self.forget(key)
        if entry is None or entry.stamps != stamps:
            watch_optimizers()[id(self)] = self
            owner = weakref.ref(self)

            def on_death(_: object) -> None:
                if (alive := owner()) is not None:
                    alive.forget(key)

            entry = _Entry(_native.FrozenConstants(), stamps, [weakref.ref(storage, on_death) for storage in storages])
        entry.identity = self._segment.frozen_identity(slots, self._has_versions)
        self._by_storage[key] = self._by_identity[entry.identity] = entry
        return entry

    def forget(self, key: Hashable) -> _Entry | None:
        entry = self._by_storage.pop(key, None)
        if entry is not None:
            self._by_identity.pop(entry.identity, None)
        return entry


@functools.cache
def watch_optimizers() -> weakref.WeakValueDictionary[int, Any]:
    """By id, those whose `forget_readers_of` is told of each optimizer's step, which may not show in samples."""
    told: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        # PyTorch counts the writes of a compiled step.
        if torch.compiler.is_compiling() or not told:
            return
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        stepped = (parameter for parameter in parameters if parameter.grad is not None)
        storages = {id(parameter.untyped_storage()) for parameter in stepped if has_storage(parameter)}
        for reference in told.valuerefs():
            if (weights := reference()) is not None:
                weights.forget_readers_of(storages)

    register_optimizer_step_post_hook(after_step)
    return told
