"""Two of AOTAutograd's assumptions that do not hold for Weft, lifted for the graph being compiled and for no other."""

import sys
from types import FrameType
from typing import Any

import torch
from torch._functorch._aot_autograd import schemas
from torch._guards import TracingContext


class _Anything:
    def __eq__(self, other: object) -> bool:
        return True

    __hash__ = None  # type: ignore[assignment]


def _metadata() -> list[Any]:
    """The graph's metadata, from inside its forward compiler.

    With tensor subclasses the tracing context holds only that of the flattened graph, while tangents are checked
    against that of the user's, which is found in the calling frame.
    """
    context = TracingContext.try_get()
    found = [getattr(context, "fw_metadata", None)]
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__package__") != schemas.__package__:
        frame = frame.f_back
    found.append(frame.f_locals.get("fw_metadata") if frame else None)
    return [metadata for metadata in found if metadata is not None]


def autograd_functions() -> set[Any]:
    """The classes that AOTAutograd has made, one for each graph with a backward pass."""
    return {function for function in torch.autograd.Function.__subclasses__() if hasattr(function, "compiled_fw")}


def keep_saved_tensors() -> None:
    """The engine never writes over a saved tensor, so `retain_graph` need not be refused on that account."""
    for metadata in _metadata():
        if donated := getattr(metadata, "bw_donated_idxs", None):
            donated.clear()


def accept_any_tangent_strides() -> bool:
    """Stops AOTAutograd from copying tangents into the layout it guessed. False if this PyTorch gives no way to."""
    lists: list[Any] = [getattr(metadata, "subclass_tangent_meta", None) for metadata in _metadata()]
    if not lists or None in lists or not hasattr(schemas, "MemoryFormatMeta"):
        return False
    anything: Any = _Anything()
    pending = [tangent for tangents in lists for tangent in tangents]
    while pending:
        tangent = pending.pop()
        pending += getattr(tangent, "attrs", {}).values()
        if hasattr(tangent, "memory_format"):
            tangent.memory_format = schemas.MemoryFormatMeta(size=anything, stride=anything)
    return True
