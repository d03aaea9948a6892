"""Notes the Python objects that a model's code can change, and puts them back."""

import argparse
import collections
import dataclasses
import dis
import functools
import gc
import operator
import random
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ._compat import (
    FakeTensor,
    FunctionalTensor,
    has_storage,
    memory_of,
    without_dispatch_modes,
    without_torch_function,
)

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
_TRACED = (FakeTensor, FunctionalTensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_LIBRARIES = (sys.stdlib_module_names - {"__main__"}) | {"torch", "torch_weft", "numpy", "sympy"}
# The libraries' objects that hold a model's state. The others, such as loggers and queues, are not looked into.
_RECORDS = (torch.nn.Module, types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
_STATEFUL_PACKAGES = ("torch.nn.", "torch.optim.", "torch.amp.")
# An object that holds one of these is likely to be changed by other threads too.
_CONCURRENT = ("threading", "_thread", "queue", "_queue")
_LRU_CACHE = type(functools.cache(len))
_MOST_ARRAY_BYTES = 256 << 20
_DEEPEST_CACHE_ENTRY = 6
_UNSET = object()


def _is_from_library(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in _LIBRARIES


def _is_record(kind: type) -> bool:
    if issubclass(kind, (type, types.ModuleType)):
        return False
    return not _is_from_library(kind) or issubclass(kind, _RECORDS) or kind.__module__.startswith(_STATEFUL_PACKAGES)


def _attributes(value: Any) -> dict[str, Any] | None:
    """Without running any of the object's code."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None


def _holds_traced(values: Iterable[Any], depth: int = _DEEPEST_CACHE_ENTRY) -> bool:
    for value in values:
        kind = type(value)
        if issubclass(kind, _TRACED):
            return True
        is_holder = issubclass(kind, (dict, list, tuple, set, collections.deque)) or _is_record(kind)
        if is_holder and depth and _holds_traced(gc.get_referents(value), depth - 1):
            return True
    return False


@dataclasses.dataclass
class _Place:
    """Something that holds objects, and those that it held."""

    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], object]
    is_own: bool

    def __post_init__(self) -> None:
        self.before = self.read()

    def has_changed(self) -> bool:
        now = self.read()
        return len(now) != len(self.before) or not all(map(operator.is_, now, self.before))

    def restore(self) -> None:
        if not self.has_changed():
            return
        known = set(map(id, self.before))
        if self.is_own or _holds_traced(item for item in self.read() if id(item) not in known):
            self.write(self.before)


def _mapping_place(mapping: dict[Any, Any], is_own: bool) -> _Place:
    # A subclass's own methods may refuse a write, or load its items as they are read.
    kind: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict

    def write(before: list[Any]) -> None:
        wanted = dict(zip(before[::2], before[1::2], strict=True))
        for key in [key for key in kind.keys(mapping) if key not in wanted]:
            kind.__delitem__(mapping, key)
        if is_own and not all(map(operator.is_, kind.keys(mapping), wanted)):
            kind.clear(mapping)  # for the order of its keys
        for key, value in wanted.items():
            kind.__setitem__(mapping, key, value)

    return _Place(lambda: [part for item in list(kind.items(mapping)) for part in item], write, is_own)


def _collection_place(collection: Any, is_own: bool) -> _Place:
    kind: Any = next(kind for kind in (list, set, collections.deque) if isinstance(collection, kind))

    def write(before: list[Any]) -> None:
        kind.clear(collection)
        (kind.update if kind is set else kind.extend)(collection, before)

    return _Place(lambda: list(kind.__iter__(collection)), write, is_own)


def _field_place(owner: Any, field: Any, is_own: bool) -> _Place:
    """For a slot, or a cell's contents. `field` is the descriptor."""

    def read() -> list[Any]:
        try:
            return [field.__get__(owner)]
        except (AttributeError, ValueError):
            return []

    return _Place(read, lambda before: field.__set__(owner, *before) if before else field.__delete__(owner), is_own)


def _class_place(kind: type, is_own: bool) -> _Place:
    def write(before: list[Any]) -> None:
        wanted = dict(zip(before[::2], before[1::2], strict=True))
        for name in vars(kind).keys() - wanted.keys():
            type.__delattr__(kind, name)
        for name, value in wanted.items():
            if vars(kind).get(name, _UNSET) is not value:
                type.__setattr__(kind, name, value)

    return _Place(lambda: [part for item in list(vars(kind).items()) for part in item], write, is_own)


@dataclasses.dataclass
class _Generator:
    name: str
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]

    def __post_init__(self) -> None:
        self.before = self.get_state()

    def has_moved(self) -> bool:
        return _plain(self.get_state()) != _plain(self.before)


def _plain(state: Any) -> Any:
    if isinstance(state, (dict, tuple)):
        return [_plain(part) for part in (state.values() if isinstance(state, dict) else state)]
    return state.tolist() if hasattr(state, "tolist") else state


def _generator_of(value: Any) -> _Generator | None:
    kind, numpy = type(value), sys.modules.get("numpy.random")
    if issubclass(kind, torch.Generator):
        return _Generator("a torch.Generator", value.get_state, value.set_state)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _Generator("Python's random", value.getstate, value.setstate)
    if numpy and issubclass(kind, numpy.RandomState):
        return _Generator("numpy.random", functools.partial(value.get_state, legacy=False), value.set_state)
    if numpy and issubclass(kind, numpy.Generator):
        bits = value.bit_generator
        return _Generator("numpy.random", lambda: bits.state, functools.partial(setattr, bits, "state"))
    return None


def _global_generators() -> list[_Generator]:
    found = [
        _Generator("PyTorch's generator", torch.get_rng_state, torch.set_rng_state),
        _Generator("Python's random", random.getstate, random.setstate),
    ]
    if numpy := sys.modules.get("numpy"):
        get_state = functools.partial(numpy.random.get_state, legacy=False)
        found.append(_Generator("numpy.random", get_state, numpy.random.set_state))
    for kind in (getattr(torch, "weft", None), torch.cuda):
        if kind is None or not kind.is_initialized():
            continue
        for index in range(kind.device_count()):
            get_state = functools.partial(kind.get_rng_state, index)
            found.append(_Generator("a device's generator", get_state, functools.partial(_set_state, kind, index)))
    return found


def _set_state(kind: Any, index: int, state: torch.Tensor) -> None:
    kind.set_rng_state(state, index)


def random_states() -> list[Callable[[], object]]:
    """For each global generator, a function that puts it back to where it is now."""
    return [functools.partial(generator.set_state, generator.before) for generator in _global_generators()]


def _view_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return memory_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


@functools.lru_cache(maxsize=1024)
def _globals_read_by(code: types.CodeType) -> frozenset[str]:
    own = frozenset(step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    return own.union(*(_globals_read_by(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


class Snapshot:
    """The state of the global generators, and of all that can be reached from the objects that are noted.

    What those objects hold is their own, and is always put back. What their code reaches through globals and closures
    may be shared with the rest of the program, so it is put back only where a traced tensor has been left in it.
    The values of tensors are not kept.
    """

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._places: list[_Place] = []
        self._generators = _global_generators()
        self._tensors: list[tuple[torch.Tensor, torch.Tensor, bool]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._array_bytes = 0
        self._functions: list[Any] = []
        self._caches: list[Any] = []

    def note(self, *roots: Any) -> None:
        with without_torch_function(), without_dispatch_modes():
            self._walk(list(roots), True)

    def note_code(self) -> None:
        """Also notes the closures and globals of the functions that have been met."""
        while self._functions:
            function = self._functions.pop()
            defaults = (function.__defaults__, function.__kwdefaults__, vars(function))
            self._walk([*defaults, function.__closure__], False)
            self._note_globals(function.__code__, function.__globals__)

    def note_callers(self, frame: types.FrameType | None, last: types.CodeType) -> None:
        """The same for the code that is running, from `frame` out to that of `last`."""
        while frame is not None and frame.f_code is not last:
            if id(frame.f_code) not in self._seen:
                self._note_globals(frame.f_code, frame.f_globals)
                self.note_code()
            frame = frame.f_back

    def has_changed(self) -> bool:
        """Whether any attribute, container or array has."""
        changed = (array.tobytes() != before.tobytes() for array, before in self._arrays)
        return any(place.has_changed() for place in self._places) or any(changed)

    def moved_generator(self) -> str | None:
        return next((generator.name for generator in self._generators if generator.has_moved()), None)

    def restore(self) -> None:
        for place in reversed(self._places):
            place.restore()
        for tensor, before, requires_grad in self._tensors:
            if _view_of(tensor) != _view_of(before):
                tensor.data = before
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                tensor.requires_grad_(requires_grad)
        for array, before in self._arrays:
            if array.shape == before.shape and array.tobytes() != before.tobytes():
                array[...] = before
        for cache in self._caches:  # these cannot be put back
            if _holds_traced(gc.get_referents(cache)):
                cache.cache_clear()
        for generator in reversed(self._generators):
            generator.set_state(generator.before)

    def _note_globals(self, code: types.CodeType, names: dict[str, Any]) -> None:
        self._seen[id(code)] = code
        if str(names.get("__name__")).partition(".")[0] in _LIBRARIES:
            return
        if id(names) not in self._seen:
            self._seen[id(names)] = names
            self._places.append(_mapping_place(names, False))
        self._walk([names.get(name) for name in (code.co_name, *_globals_read_by(code))], False)

    def _walk(self, pending: list[Any], is_own: bool) -> None:
        shared: list[Any] = []
        while pending:
            value = pending.pop()
            if type(value) in _ATOMS or id(value) in self._seen:
                continue
            if is_own and self._is_concurrent(value):
                shared.append(value)
                continue
            self._seen[id(value)] = value
            pending += self._parts(value, is_own)
        if shared:
            self._walk(shared, False)

    @staticmethod
    def _is_concurrent(value: Any) -> bool:
        kind = type(value)
        if not _is_record(kind) or issubclass(kind, torch.nn.Module):
            return False
        return any(type(part).__module__ in _CONCURRENT for part in list((_attributes(value) or {}).values()))

    def _keep(self, place: _Place) -> list[Any]:
        self._places.append(place)
        return place.before

    def _parts(self, value: Any, is_own: bool) -> list[Any]:
        """Notes one object, and gives those that it leads to."""
        kind, parts = type(value), []
        if issubclass(kind, dict):
            parts += self._keep(_mapping_place(value, is_own))
        elif issubclass(kind, (list, set, collections.deque)):
            parts += self._keep(_collection_place(value, is_own))
        elif issubclass(kind, tuple):
            parts += tuple.__iter__(value)
        elif issubclass(kind, torch.Tensor):
            return self._tensor_parts(value) if is_own else []
        elif issubclass(kind, type):
            return self._class_parts(value, is_own)
        elif kind is types.FunctionType:
            self._functions += [] if _is_from_library(value) and not hasattr(value, "__wrapped__") else [value]
        elif kind is _LRU_CACHE and not _is_from_library(value):
            self._caches.append(value)
        elif kind in (staticmethod, classmethod, property):
            wrapped = value.fget if kind is property else value.__func__
            return [wrapped] if type(wrapped) is _LRU_CACHE else []
        elif kind is types.MethodType:
            return [value.__func__, value.__self__]
        elif kind is functools.partial:
            return [value.func, value.args, value.keywords]
        elif kind is types.CellType:
            return self._keep(_field_place(value, vars(kind)["cell_contents"], is_own))
        elif generator := _generator_of(value):
            self._generators.append(generator)
        elif is_own and kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            self._note_array(value)
        if _is_record(kind):
            parts += [_attributes(value), kind]
            for base in kind.__mro__:
                fields = vars(base).values() if "__slots__" in vars(base) else ()
                for field in (field for field in fields if isinstance(field, types.MemberDescriptorType)):
                    parts += self._keep(_field_place(value, field, is_own))
        return parts

    def _tensor_parts(self, tensor: torch.Tensor) -> list[Any]:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return []
        if tensor.layout == torch.strided and not tensor.is_nested and has_storage(tensor):
            self._tensors.append((tensor, tensor.detach(), tensor.requires_grad))
        return [vars(tensor)]

    def _class_parts(self, kind: type, is_own: bool) -> list[Any]:
        if _is_from_library(kind):
            return []
        members = self._keep(_class_place(kind, is_own and issubclass(kind, torch.nn.Module)))
        # To follow every method would lead through whole libraries. note_callers finds those that run.
        named = zip(members[::2], members[1::2], strict=True)
        data = [member for name, member in named if name == "forward" or type(member) is not types.FunctionType]
        return [*kind.__bases__, *data]

    def _note_array(self, array: Any) -> None:
        # A model may lead to its whole data set.
        if array.flags.writeable and self._array_bytes + array.nbytes <= _MOST_ARRAY_BYTES:
            self._array_bytes += array.nbytes
            self._arrays.append((array, array.copy()))
