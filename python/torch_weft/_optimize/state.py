"""The Python state that a traced call can have read, so that a later call sees whether any of it has changed.

It is all that can be reached from the module and from each function that runs, through the names in those functions'
code or given to `getattr`. A function is seen before it runs, so the state is noted before it can be written.
"""

import builtins
import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import gc
import logging
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from .. import _native
from .._compat import without_torch_function
from .graph import Uncapturable

SCALARS = frozenset({int, bool, float, complex, str, bytes, type(None), type(...)})
SCALARS |= {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
_MOST_OBJECTS = 200_000
_ABSENT: Any = object()
# What these do is not part of a model, and is done only while it is traced.
_OUTSIDE = (
    "logging",
    "warnings",
    "importlib",
    "_frozen_importlib",
    "_frozen_importlib_external",
    "typing",
    "re",
    "abc",
)
_PURE_MODULES = {"builtins", "math", "_operator", "_functools", "itertools", "_collections", "_contextvars", "_abc"}
_PURE_MODULES |= {
    "torch",
    "_thread",
    "_warnings",
    "_weakref",
    "weakref",
    "re",
    "sys",
    "collections",
    "_struct",
    "unicodedata",
}
_IMPURE = {"print", "input", "open", "exec", "eval", "globals", "breakpoint", "start_new_thread", "manual_seed", "seed"}
_BUILT_IN_METHODS = (types.MethodDescriptorType, types.ClassMethodDescriptorType, types.BuiltinMethodType)
_LRU_CACHE = type(functools.cache(id))
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    types.MappingProxyType: (),
    property: ("fget", "fset"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    functools.partial: ("func", "args", "keywords"),
}


def contents(container: Any) -> Any:
    if isinstance(container, dict):
        kind: Any = collections.OrderedDict if _is_ordered(container) else dict
        return dict(kind.items(container))
    if isinstance(container, list):
        return list(list.__iter__(container))
    try:
        return [container.cell_contents]
    except ValueError:
        return []


def _is_ordered(container: Any) -> bool:
    return isinstance(container, collections.OrderedDict)


def restore(container: Any, old: Any) -> None:
    if isinstance(container, dict):
        kind: Any = collections.OrderedDict if _is_ordered(container) else dict
        kind.clear(container)
        for key, value in old.items():
            kind.__setitem__(container, key, value)
    elif isinstance(container, list):
        list.__setitem__(container, slice(None), old)
    elif old:
        container.cell_contents = old[0]


def attributes(value: Any) -> dict[str, Any] | None:
    if isinstance(value, type):
        return gc.get_referents(vars(value))[0]  # type: ignore[no-any-return]
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return None


def is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in SCALARS and repr(a) == repr(b))


@dataclasses.dataclass
class Noted:
    """A dict, a list or a cell. Of a namespace only the entries with these `names` count."""

    container: Any
    old: Any
    names: set[str] | None = None
    owner: Any = None

    def differences(self) -> list[tuple[Any, Any]]:
        """Each has an old value and a new one."""
        now = self.container if self.names is not None else contents(self.container)
        if self.names is not None:
            pairs = [(self.old.get(name, _ABSENT), now.get(name, _ABSENT)) for name in self.names & {*self.old, *now}]
        elif isinstance(now, dict):
            pairs = [(self.old.get(key, _ABSENT), now.get(key, _ABSENT)) for key in self.old.keys() | now.keys()]
            pairs += [] if all(map(is_same, self.old, now)) else [(None, _ABSENT)]
        else:
            pairs = list(zip([*self.old, _ABSENT], [*now, _ABSENT], strict=False))
        return [pair for pair in pairs if not is_same(*pair)]


class Verdict(enum.Enum):
    SAME = enum.auto()
    # Only numbers, flags and the like differ, and may come back.
    DIFFERS = enum.auto()
    GONE = enum.auto()


class Guard:
    def __init__(self, noted: list[Noted], checks: list[tuple[Callable[[], Any], Any]], objects: list[Any]) -> None:
        self._noted, self._checks = noted, checks
        self._identities = _native.Watch()
        self._held = [(each, self._identities.add_object(each)) for each in objects]
        self._watch_anew()

    def _watch_anew(self) -> None:
        watch = _native.Watch()
        held = [
            dict.copy(each.container) if each.names is not None else contents(each.container) for each in self._noted
        ]
        for each in self._noted:
            watch.add(each.container, each.names)
        # The values that are not watched may go.
        self._watch = (
            watch,
            [
                (list(now), [now[name] for name in now.keys() & each.names]) if each.names is not None else now
                for each, now in zip(self._noted, held, strict=True)
            ],
        )

    def verdict(self) -> Verdict:
        if self._identities.has_an_object_changed():
            return Verdict.GONE
        first = self._watch[0].first_change()
        if first >= 0:
            for noted in self._noted[first:]:
                if differences := noted.differences():
                    is_gone = any(type(old) not in SCALARS and old is not _ABSENT for old, _ in differences)
                    return Verdict.GONE if is_gone else Verdict.DIFFERS
            self._watch_anew()
        for read, old in self._checks:
            if not is_same(read(), old):
                return Verdict.DIFFERS
        return Verdict.SAME


class State:
    def __init__(self, opaque: tuple[type, ...]) -> None:
        self.objects: dict[int, Any] = {}
        self.names = {"__call__", "__getattr__", "__getattribute__", "__getitem__", "__len__", "__iter__", "__bool__"}
        self.names |= {"codes", "scales", "settings"}  # a quantised weight's
        self.needs_gradients = torch.is_grad_enabled()
        self.refusal: str | None = None
        self._opaque = (logging.Logger, dataclasses.Field, *opaque)
        self._noted: dict[int, Noted] = {}
        self._checks: list[tuple[Callable[[], Any], Any]] = []
        self._by_name: dict[str, list[Any]] = collections.defaultdict(list)
        self._large: list[dict[str, Any]] = []
        self._codes: dict[tuple[types.CodeType, int], bool] = {}
        self._cached: set[types.CodeType] = set()
        self._outside: types.FrameType | None = None
        self._profile: Any = None

    @property
    def is_outside(self) -> bool:
        """Whether the code that runs is an import, a log message or the like."""
        return self._outside is not None

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise Uncapturable(reason)

    def check(self, read: Callable[[], Any]) -> None:
        self._checks.append((read, read()))

    def pause(self) -> None:
        sys.setprofile(None)

    def resume(self) -> None:
        sys.setprofile(self._profile)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        thread, before = threading.get_ident(), sys.getprofile()
        originals = {name: getattr(builtins, name) for name in ("getattr", "hasattr", "setattr", "delattr")}

        def noting(original: Any) -> Any:
            def call(target: Any, name: str, *rest: Any) -> Any:
                if name not in self.names and sys.getprofile() is self._profile and threading.get_ident() == thread:
                    self._unwatched(self._add_names, {name})
                return original(target, name, *rest)

            return call

        self._profile = self._on_event
        vars(builtins).update({name: noting(original) for name, original in originals.items()})
        self.resume()
        try:
            yield
        finally:
            sys.setprofile(before)
            self._profile = _ABSENT
            vars(builtins).update(originals)

    def changed(self, checks: bool = True) -> list[Noted]:
        def may_differ(noted: Noted) -> bool:
            now = noted.container if noted.names is not None else contents(noted.container)
            values = (noted.old.values(), now.values()) if isinstance(now, dict) else (noted.old, now)
            return len(now) != len(noted.old) or not all(map(_is, *values))

        if checks and not all(is_same(read(), old) for read, old in self._checks):
            raise Uncapturable("it changes a set, a slot or a context variable")
        return [noted for noted in self._noted.values() if may_differ(noted) and noted.differences()]

    def guard(self) -> Guard:
        for noted in self._noted.values():
            if noted.names is not None:
                noted.old = {name: noted.old[name] for name in noted.old.keys() & noted.names}
        ran = {code for code, _ in self._codes}
        objects = [each for each in self.objects.values() if type(each) is types.FunctionType and each.__code__ in ran]
        owners = [noted.owner[0] for noted in self._noted.values() if noted.owner]
        objects += [each for each in owners if not issubclass(type(each), (type, types.FunctionType, types.ModuleType))]
        return Guard(list(self._noted.values()), self._checks, objects)

    def note(self, *roots: Any) -> None:
        pending = list(roots)
        while pending:
            value = pending.pop()
            if type(value) not in SCALARS and id(value) not in self.objects:
                self.objects[id(value)] = value
                pending += self._parts(value)
        if len(self.objects) > _MOST_OBJECTS:
            self.refuse(f"it can reach more than {_MOST_OBJECTS} Python objects")

    def _unwatched(self, function: Any, *args: Any) -> None:
        self.pause()
        with without_torch_function():
            function(*args)
        self.resume()

    def _container(self, container: Any, owner: Any = None) -> Any:
        """Gives what it holds, or of an `owner`'s namespace what has a known name."""
        old = contents(container) if owner is None else dict.copy(container)
        noted = self._noted.setdefault(id(container), Noted(container, old, self.names if owner else None, owner))
        if owner is None:
            noted.names = None
            return old.values() if isinstance(old, dict) else old
        if len(old) > 64:
            self._large.append(old)
        else:
            for name, value in old.items():
                self._by_name[name].append(value)
        return [old[name] for name in old.keys() & self.names]

    def _parts(self, value: Any) -> list[Any]:
        kind: Any = type(value)
        if value is sys or value is builtins or issubclass(kind, self._opaque) or kind.__module__ == "torch._ops":
            return []
        if kind in (tuple, frozenset):
            return list(value)
        if kind in (dict, list, collections.OrderedDict, types.CellType):
            return list(self._container(value))
        parts = [getattr(value, name) for name in _PARTS.get(kind, ())]
        if issubclass(kind, type):
            if not value.__flags__ & (1 << 9):  # a built-in type cannot change
                return []
            parts += value.__mro__[1:]
        elif issubclass(kind, (dict, list)):
            parts += self._container(value)
        elif issubclass(kind, tuple):
            parts += value
        elif issubclass(kind, (set, collections.deque, bytearray)):
            self.check(lambda: repr([item if type(item) in SCALARS else id(item) for item in value]))
        elif kind is contextvars.ContextVar:
            self.check(lambda: value.get(None))
        elif issubclass(kind, threading.local):
            self.check(lambda: repr([item if type(item) in SCALARS else id(item) for item in vars(value).values()]))
            return list(vars(value).values())
        elif kind is _LRU_CACHE and hasattr(value.__wrapped__, "__code__"):
            self._cached.add(value.__wrapped__.__code__)
        elif kind in (weakref.ref, types.MappingProxyType):
            parts += [value()] if kind is weakref.ref else gc.get_referents(value)
        elif kind.__name__ == "ndarray":
            self.check(value.tobytes)
        elif kind is types.GeneratorType or (hasattr(kind, "__next__") and not hasattr(kind, "write")):
            self.refuse(f"it can reach an iterator, a {kind.__name__}")
        for slot in _slots(kind):
            read = functools.partial(_slot_value, slot, value)
            self.check(read)
            parts.append(read())
        namespace = attributes(value)
        # Most functions and tensors have no attributes, and checking each for new ones would take long.
        if namespace is not None and (namespace or not issubclass(kind, (types.FunctionType, torch.Tensor))):
            parts += self._container(namespace, [value])
        return [*parts, kind]

    def _add_names(self, names: set[str]) -> None:
        if new := names - self.names:
            self.names |= new
            self.note(*[value for name in new for value in self._by_name.pop(name, ())])
            self.note(*[namespace[name] for namespace in self._large for name in namespace.keys() & new])

    def _on_event(self, frame: types.FrameType, event: str, function: Any) -> None:
        if self._outside is not None:
            if event == "return" and frame is self._outside:
                self._outside = None
        elif event == "call":
            if self._codes.get((frame.f_code, id(frame.f_globals)), True):
                with without_torch_function():
                    self._enter(frame)
        elif event == "c_call" and frame.f_globals.get("__package__") != __package__:
            module = _module_of(function)
            if module.partition(".")[0] not in _PURE_MODULES or function.__name__ in _IMPURE:
                self.refuse(f"it calls {module}.{function.__qualname__}")

    def _enter(self, frame: types.FrameType) -> None:
        code, module = frame.f_code, frame.f_globals.get("__name__") or ""
        key = code, id(frame.f_globals)
        if module.partition(".")[0] in _OUTSIDE or module == f"{__package__}.integers" or code in self._cached:
            self._outside = frame
            return
        if module.startswith("torch_weft."):
            self._codes[key] = False
            return
        # Such code may read any attribute of its arguments. Module's own only looks for parameters and submodules.
        is_reflective = not {"__dict__", "vars", "__getattribute__", "attrgetter"}.isdisjoint(code.co_names)
        is_reflective = is_reflective and module != "torch.nn.modules.module"
        if key not in self._codes:
            if id(frame.f_globals) not in self._noted:
                self.note(*self._container(frame.f_globals, [frame.f_globals]))
            self.note(*[sys.modules[name] for name in code.co_names if name in sys.modules])
            constants = [item for each in code.co_consts for item in (each if type(each) is tuple else [each])]
            texts = [item for item in constants if type(item) is str] if "__dict__" in code.co_names else []
            self._add_names({*code.co_names, *texts})
        self._codes[key] = is_reflective
        for value in list(frame.f_locals.values()) if is_reflective else ():
            if type(value) is str:
                self._add_names({value})
            elif (
                code.co_name != "__getattribute__" and (namespace := attributes(value)) and id(namespace) in self._noted
            ):
                self.note(*self._container(namespace))


def _module_of(function: Any) -> str:
    """For a method, that of the built-in class that defines it."""
    owner = function.__self__
    if function.__module__ or owner is None:
        return function.__module__ or "builtins"
    classes = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
    found = (each for each in classes if type(vars(each).get(function.__name__)) in _BUILT_IN_METHODS)
    return next(found, object).__module__


def _is(a: Any, b: Any) -> bool:
    return a is b


@functools.lru_cache(1024)
def _slots(kind: type) -> list[Any]:
    classes = [each for each in kind.__mro__ if "__slots__" in vars(each)]
    return [slot for each in classes for slot in vars(each).values() if type(slot) is types.MemberDescriptorType]


def _slot_value(slot: Any, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return None
