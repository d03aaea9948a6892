"""The names that an exported model's inputs, outputs, axes and weights go by."""

import ctypes
import dataclasses
import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._compile.importer import DTYPES
from .._native import Role
from .._quantized import QuantizedWeight

# Each may need a trace of its own at size 1, alone and with the others.
_MOST_AXES = 4
_DEEPEST_STATE = 6


def map_tensors(
    value: Any, name: str, function: Callable[[str, torch.Tensor], Any], objects: dict[str, Any] | None = None
) -> Any:
    """Replaces each tensor in nested mappings, lists and tuples. `function` also gets the dotted way to it.

    Other objects that hold tensors stay as they are, and are noted in `objects`.
    """

    def inside(key: Any, item: Any) -> Any:
        return map_tensors(item, f"{name}.{key}" if name else str(key), function, objects)

    if isinstance(value, torch.Tensor):
        return function(name, value)
    if isinstance(value, Mapping):
        return {key: inside(key, item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(inside, value._fields, value))
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(inside(*entry) for entry in enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{field: inside(field, getattr(value, field)) for field in fields})
    if value is None or isinstance(value, (bool, int, float, str, torch.dtype)):
        return value
    if objects is not None and not isinstance(value, torch.nn.Module) and held_tensors(value, name):
        return objects.setdefault(name, value)
    raise TypeError(f"got a {type(value).__name__} as {name!r}, expected tensors, or mappings, lists or tuples of them")


def held_tensors(value: Any, name: str, depth: int = _DEEPEST_STATE) -> dict[str, torch.Tensor]:
    """Those in an object's attributes, and in the lists, dicts and objects there."""
    if isinstance(value, torch.Tensor):
        return {name: value}
    if isinstance(value, (list, tuple)):
        value = dict(enumerate(value))
    elif not isinstance(value, Mapping):
        value = {} if callable(value) or inspect.ismodule(value) else getattr(value, "__dict__", {})
    found = (held_tensors(item, f"{name}.{key}", depth - 1) for key, item in value.items() if depth)
    return {way: tensor for each in found for way, tensor in each.items()}


def named_tensors(value: Any, name: str = "", objects: dict[str, Any] | None = None) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}

    def note(way: str, tensor: torch.Tensor) -> torch.Tensor:
        if way in found:
            raise ValueError(f"got two tensors under the name {way!r}, expected each to have its own")
        return found.setdefault(way, tensor)

    map_tensors(value, name, note, objects)
    return found


def check_plain(name: str, tensor: torch.Tensor) -> None:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_nested or tensor.dtype not in DTYPES:
        raise NotImplementedError(
            f"got a {type(tensor).__name__} of {tensor.dtype} and {tensor.layout} as {name!r}, "
            "expected a plain strided tensor of a dtype that Weft has"
        )


def dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def digest(tensor: torch.Tensor) -> bytes:
    values = dense(tensor)
    return hashlib.sha256((ctypes.c_char * values.nbytes).from_address(values.data_ptr())).digest()


class Inputs:
    """A call of the model, with its tensors named after the parameters of `forward`."""

    def __init__(
        self, model: torch.nn.Module, examples: Any, dynamic_axes: Mapping[str, Mapping[int, str]] | None
    ) -> None:
        args: Sequence[Any] = ()
        kwargs = examples
        if not isinstance(examples, Mapping):
            args, kwargs = examples if isinstance(examples, (list, tuple)) else (examples,), {}
        signature = inspect.signature(model.forward)
        signature.bind(*args, **kwargs)
        positional: dict[str, Any] = {}
        for name, value in signature.bind_partial(*args).arguments.items():
            is_rest = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
            positional |= {f"{name}.{index}": item for index, item in enumerate(value)} if is_rest else {name: value}
        self._arguments = {**positional, **kwargs}
        self._positional = list(positional)
        # Objects whose tensors the model keeps from call to call.
        self.objects: dict[str, Any] = {}
        self.examples = named_tensors(self._arguments, "", self.objects)
        self.state = {way: x for name, each in self.objects.items() for way, x in held_tensors(each, name).items()}
        for name, tensor in self.examples.items():
            check_plain(name, tensor)

        self.sizes: dict[str, list[int | str]] = {name: list(tensor.shape) for name, tensor in self.examples.items()}
        # The size that each axis has in the examples.
        self.axes: dict[str, int] = {}
        for name, marks in (self._batch_axes() if dynamic_axes is None else dynamic_axes).items():
            self._mark(name, marks)
        if len(self.axes) > _MOST_AXES:
            raise ValueError(f"got {len(self.axes)} names in dynamic_axes, expected at most {_MOST_AXES}")

    def call(self, model: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> Any:
        arguments = map_tensors(self._arguments, "", lambda name, _: tensors[name], {})
        args = [arguments.pop(name) for name in self._positional]
        return model(*args, **arguments)

    def _batch_axes(self) -> dict[str, dict[int, str]]:
        leading = {name: tensor.shape[0] for name, tensor in self.examples.items() if tensor.dim() > 0}
        return {name: {0: "batch"} for name, size in leading.items() if size == next(iter(leading.values()))}

    def _mark(self, name: str, marks: Mapping[int, str]) -> None:
        if name not in self.examples:
            raise ValueError(f"got {name!r} in dynamic_axes, expected one of the inputs {list(self.examples)}")
        shape = self.examples[name].shape
        if not isinstance(marks, Mapping) or not all(
            isinstance(axis, int) and -len(shape) <= axis < len(shape) and isinstance(label, str) and label
            for axis, label in marks.items()
        ):
            raise ValueError(
                f"got {marks!r} for {name!r} in dynamic_axes, expected a mapping from some of its {len(shape)} axes "
                "to names, such as {0: 'batch'}"
            )
        if len({axis % len(shape) for axis in marks}) < len(marks):
            raise ValueError(f"got {marks!r} for {name!r} in dynamic_axes, expected each axis at most once")
        for axis, label in marks.items():
            if self.axes.setdefault(label, shape[axis]) != shape[axis]:
                raise ValueError(
                    f"got the size {shape[axis]} for the axis {label!r} of {name!r}, expected {self.axes[label]}"
                )
            self.sizes[name][axis] = label


@dataclasses.dataclass(eq=False)
class Weight:
    names: list[str]
    role: Role
    tensor: torch.Tensor


def parameters_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A quantised weight is its codes and its scales."""
    found: dict[str, torch.Tensor] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        is_quantized = isinstance(weight, QuantizedWeight)
        found |= (
            {f"{name}.{part}": getattr(weight, part) for part in ("codes", "scales")}
            if is_quantized
            else {name: weight}
        )
    return found


def weights_of(model: torch.nn.Module, state: Mapping[str, torch.Tensor], training: bool) -> list[Weight]:
    """Parameters and then buffers. Those that see the same memory in the same way are one weight."""
    found: dict[Any, Weight] = {}
    buffers = {**dict(model.named_buffers(remove_duplicate=False)), **state}
    for is_parameter, members in ((True, parameters_of(model)), (False, buffers)):
        for name, tensor in members.items():
            check_plain(name, tensor)
            if tensor.is_meta:
                raise ValueError(f"got {name!r} on the meta device, expected a weight that has values")
            role = Role.BUFFER
            if is_parameter:
                role = Role.PARAMETER if training and tensor.requires_grad else Role.FIXED_PARAMETER
            place = (tensor.device, tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride())
            found.setdefault((role, place), Weight([], role, tensor)).names.append(name)
    return list(found.values())
