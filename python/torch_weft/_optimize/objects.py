"""Writes the Python that takes a call's arguments apart, and that puts its results and its changes to objects in place.

Every key and constant goes through a table, so no text of the user's is in that code.
"""

import collections
import enum
import types
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch

from .._quantized import QuantizedWeight
from .graph import Uncapturable
from .integers import Integer
from .state import SCALARS, Noted, State, attributes, contents, is_same, restore
from .tracer import StandIn, Tracer

_BY_IDENTITY = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, enum.Enum, torch.nn.Module)
_BUILT_IN_BASES = (collections.OrderedDict, dict, list, tuple, object)
_DEEPEST = 32

Path = tuple[Any, ...]


def _base_of(kind: type) -> Any:
    """The built-in type that holds an object's items, or None unless these and its __dict__ are all that it has."""
    base = next(each for each in kind.__mro__ if each in _BUILT_IN_BASES or "__module__" not in vars(each))
    has_slots = any(vars(each).get("__slots__") for each in kind.__mro__)
    return base if base in _BUILT_IN_BASES and not has_slots and kind.__basicsize__ <= base.__basicsize__ + 16 else None


class Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, Any] = {"same": is_same, "restore": restore}
        self._constants: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        name = self._constants.setdefault(id(value), f"c{len(self._constants)}")
        self._names[name] = value
        return name

    def function(self, parameters: str) -> Callable[..., Any]:
        exec("\n ".join([f"def made({parameters}):", *self.lines]), self._names)
        return self._names.pop("made")  # type: ignore[no-any-return]


class Arguments:
    """`match(args, kwargs)` gives the tensors, the varying integers and the objects of a call like this one, or None.

    The integers at the `varying` paths become symbols, in the objects themselves until `restore`.
    """

    def __init__(self, tracer: Tracer, state: State, varying: Container[Path]) -> None:
        self._tracer, self._state, self._varying = tracer, state, varying
        self._source = Source()
        self._variables: dict[int, str] = {}
        self.tensors: list[torch.Tensor] = []
        # The symbols of the varying integers, and all integers by their paths.
        self.symbols: list[Any] = []
        self.integers: dict[Path, int] = {}
        self.objects: list[Any] = []
        self.containers: list[Noted] = []
        self._given: list[tuple[Any, Any]] = []
        self._found: tuple[list[str], list[str], list[str]] = ([], [], [])

    def take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        taken = self._visit(args, "args", ("args",)), self._visit(dict(kwargs), "kwargs", ("kwargs",))
        tensors, integers, objects = (f"[{', '.join(names)}]" for names in self._found)
        # Objects that were apart must be apart, since a write to one would not have shown in the other.
        self._require(f"len(set(map(id, {objects}))) == {len(self.objects)}")
        self._source.lines.append(f"return {tensors}, {integers}, {objects}")
        self.match = self._source.function("args, kwargs")
        return taken

    def restore(self) -> None:
        for container, old in self._given:
            restore(container, old)

    def _require(self, condition: str) -> None:
        self._source.lines.append(f"if not ({condition}): return None")

    def _visit(self, value: Any, name: str, path: Path) -> Any:
        kind, constant = type(value), self._source.constant
        if len(path) > _DEEPEST:
            raise Uncapturable(f"its arguments are nested more than {_DEEPEST} deep")
        if kind is int:
            self.integers[path] = value
            if path in self._varying and value > 1:
                self._require(f"type({name}) is int and {name} > 1")
                self._found[1].append(name)
                self.symbols.append(self._tracer.symbols.new(value))
                return self._tracer.symbols.wrapped(self.symbols[-1])
        if kind in SCALARS:
            self._require(f"{name} is {constant(value)} or same({name}, {constant(value)})")
        elif id(value) in self._variables:
            self._require(f"{name} is {self._variables[id(value)]}")
        elif isinstance(value, torch.Tensor):
            self._require(f"type({name}) is {constant(kind)} and not {name}.is_neg()")
            self._variables[id(value)] = name
            self._found[0].append(name)
            self.tensors.append(value)
            self._tracer.add_operand(value, may_vary=True)
        elif isinstance(value, _BY_IDENTITY) or _base_of(kind) is None:
            self._require(f"{name} is {constant(value)}")
            self._state.note(value)
        else:
            self._require(f"type({name}) is {constant(kind)}")
            return self._visit_parts(value, name, path)
        return value

    def _visit_parts(self, value: Any, name: str, path: Path) -> Any:
        self._state.note(type(value))
        base = _base_of(type(value))
        if base is tuple:
            items = self._visit_items(dict(enumerate(value)), name, None, path)
            return value if all(map(is_same, items.values(), value)) else tuple.__new__(type(value), items.values())
        self._variables[id(value)] = name
        self._add_object(value, name)
        if base is not object:
            self._visit_container(value, name, base, path)
        if (namespace := attributes(value)) is not None and type(value) is not base:
            self._source.lines.append(f"{name}_ = {name}.__dict__")
            self._add_object(namespace, f"{name}_")
            self._visit_container(namespace, f"{name}_", dict, (*path, "__dict__"))
        return value

    def _add_object(self, value: Any, name: str) -> None:
        self._found[2].append(name)
        self.objects.append(value)

    def _visit_container(self, container: Any, name: str, base: Any, path: Path) -> None:
        old = contents(container)
        is_list = base is list
        items = self._visit_items(dict(enumerate(old)) if is_list else old, name, None if is_list else base, path)
        traced = list(items.values()) if is_list else items
        self._given.append((container, old))
        restore(container, traced)
        self.containers.append(Noted(container, traced))

    def _visit_items(self, items: dict[Any, Any], name: str, mapping: Any, path: Path) -> dict[Any, Any]:
        constant = self._source.constant
        if not all(type(key) in SCALARS or isinstance(key, enum.Enum) for key in items):
            raise Uncapturable("an argument has keys that are neither numbers nor text")
        if mapping is None:
            self._require(f"len({name}) == {len(items)}")
        else:
            self._require(f"[*{constant(mapping.keys)}({name})] == {constant(list(items))}")
        names = [f"v{len(self._source.lines)}x{index}" for index in range(len(items))]
        self._source.lines.append(
            f"[{', '.join(names)}] = {f'{constant(mapping.values)}({name})' if mapping else name}"
        )
        return {key: self._visit(items[key], own, (*path, key)) for key, own in zip(items, names, strict=True)}


class Results:
    """`finish(t, o, s)` makes a call's changes to objects, and gives its result.

    It takes the tensors in `self.tensors`, the call's objects and the symbols' values.
    """

    def __init__(self, arguments: Arguments, state: State, result: Any, changed: Iterable[Noted]) -> None:
        self._state = state
        self._source = Source()
        self._names = {id(value): f"o[{index}]" for index, value in enumerate(arguments.objects)}
        self.tensors: list[torch.Tensor] = []
        self._kept: list[Any] = []  # so that their ids stay theirs
        for noted in changed:
            self._change(noted)
        self._source.lines.append(f"return {self._made(result)}")
        self.finish = self._source.function("t, o, s")

    def _change(self, noted: Noted) -> None:
        container, now = self._made(noted.container, is_old=True), contents(noted.container)
        if type(noted.container) is not dict:
            self._source.lines.append(f"restore({container}, {self._made(now)})")
            return
        if noted.owner and isinstance(noted.owner[0], type):
            raise Uncapturable(f"it changes the class {noted.owner[0].__name__}")
        for key in noted.old.keys() - now.keys():
            self._source.lines.append(f"{container}.pop({self._source.constant(key)}, None)")
        for key, value in now.items():
            if key not in noted.old or not is_same(value, noted.old[key]):
                self._source.lines.append(f"{container}[{self._made(key)}] = {self._made(value)}")

    def _made(self, value: Any, is_old: bool = False) -> str:
        kind, constant = type(value), self._source.constant
        if id(value) in self._names:
            return self._names[id(value)]
        if kind is Integer:
            return f"({value.size})"
        if isinstance(value, torch.Tensor) and (not isinstance(value, QuantizedWeight) or type(value.codes) is StandIn):
            self.tensors.append(value)
            return self._names.setdefault(id(value), f"t[{len(self.tensors) - 1}]")
        if isinstance(value, tuple) and (kind is torch.Size or hasattr(kind, "n_fields") or _base_of(kind)):
            items = f"[{', '.join(map(self._made, value))}]"
            return f"tuple.__new__({constant(kind)}, {items})" if _base_of(kind) else f"{constant(kind)}({items})"
        if is_old or kind in SCALARS or id(value) in self._state.objects or isinstance(value, (type, enum.Enum)):
            return constant(value)
        if (base := _base_of(kind)) is None:
            raise Uncapturable(f"it gives or keeps a {kind.__name__}")
        name = self._names[id(value)] = f"v{len(self._names)}"
        self._kept.append(value)
        self._source.lines.append(f"{name} = {constant(base.__new__)}({constant(kind)})")
        if base is list:
            self._source.lines.append(f"list.extend({name}, [{', '.join(map(self._made, contents(value)))}])")
        elif base is not object:
            for key, item in contents(value).items():
                self._source.lines.append(
                    f"{constant(base.__setitem__)}({name}, {self._made(key)}, {self._made(item)})"
                )
        if namespace := attributes(value):
            items = ", ".join(f"{constant(key)}: {self._made(item)}" for key, item in namespace.items())
            self._source.lines.append(f"{name}.__dict__.update({{{items}}})")
        return name
