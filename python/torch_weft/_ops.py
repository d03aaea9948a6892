"""Asks the engine's op definitions about PyTorch's ops. src/ops/traits.h says what each trait means."""

import collections
import functools
from typing import Any

import torch

from . import _native
from ._compat import OpOverload, formal_arguments
from ._native import Cost, Op, Trait

_BY_NAME = {op.name: op for op in _native.definitions()}
_OVERLOADS: dict[str, list[Op]] = collections.defaultdict(list)
for _op in _BY_NAME.values():
    _OVERLOADS[_op.name.partition(".")[0]].append(_op)


def name_of(op: OpOverload) -> str:
    """As the definitions spell it."""
    return str(op).removeprefix("aten.").removesuffix(".default")


def aten_op(name: str) -> Any:
    """None if this PyTorch has none of that name."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


def aten_overloads(name: str) -> list[OpOverload]:
    packet = getattr(torch.ops.aten, name, None)
    return [getattr(packet, overload) for overload in packet.overloads()] if packet else []


def definitions_of(op: Any) -> list[Op]:
    """An overload's own. Failing that, or for a function's name, those of all the op's overloads."""
    if not isinstance(op, OpOverload):
        return _OVERLOADS.get(op, []) if isinstance(op, str) else []
    name = name_of(op)
    if name in _BY_NAME:
        return [_BY_NAME[name]]
    return _OVERLOADS.get(name.partition(".")[0], []) if op.namespace == "aten" else []


def sized_by_data(name: str) -> Op | None:
    """Its definition, if it is such an op."""
    return op if (op := _BY_NAME.get(name)) is not None and op.has(Trait.SIZED_BY_DATA) else None


def has_trait(op: Any, trait: Trait) -> bool:
    found = definitions_of(op)
    return bool(found) and all(definition.has(trait) for definition in found)


def cost_of(op: Any) -> Cost:
    return next((definition.cost for definition in definitions_of(op)), Cost.FEW_TERMS)


def gives_row_major(op: Any) -> bool:
    found = definitions_of(op)
    return bool(found) and all(definition.is_row_major for definition in found)


def ops_with(trait: Trait) -> list[OpOverload]:
    return [op for name, definition in _BY_NAME.items() if definition.has(trait) and (op := aten_op(name))]


def views_by_scatter() -> dict[OpOverload, OpOverload]:
    """Each key gives its first operand with one view of it replaced by its second."""
    return {aten_op(op.name): aten_op(name) for name, view in _BY_NAME.items() if (op := view.related("scatter"))}


@functools.cache
def in_place_form(op: OpOverload) -> OpOverload | None:
    def signature(form: OpOverload) -> list[tuple[str, str]]:
        return [(formal.name, str(formal.type)) for formal in formal_arguments(form)]

    forms = aten_overloads(op.overloadpacket.__name__.removesuffix("_functional") + "_")
    return next((form for form in forms if signature(form) == signature(op)), None)


def changes_only_metadata(method: str) -> bool:
    """Whether a tensor's method that ends in an underscore leaves its elements where they are, as `t_` does."""
    forms = aten_overloads(method) if method.endswith("_") and not method.endswith("__") else []
    return method == "requires_grad_" or any(torch.Tag.inplace_view in form.tags for form in forms)
