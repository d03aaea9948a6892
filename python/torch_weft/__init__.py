"""Runs PyTorch models on Weft's own kernels: `torch.compile(model, backend="weft")`, or `model.to(device())`."""

import os as _os
import sys as _sys
import typing as _typing

if _typing.TYPE_CHECKING:
    from collections.abc import Callable

    import torch

    from ._export.loading import ExportedModel
    from ._inspection.check import Comparison
    from ._inspection.report import Explanation

try:
    from . import _native
except ImportError as error:
    raise ImportError(f"Weft's engine could not be loaded ({error}). In a checkout, `make build` builds it.") from error

__all__ = [
    "__version__",
    "check",
    "device",
    "empty_cache",
    "explain",
    "export",
    "load",
    "optimize",
    "reset_stats",
    "stats",
]

__version__: str = _native.version


_Module = _typing.TypeVar("_Module", bound="torch.nn.Module")


def optimize(model: _Module, *, freeze: bool = False, quantize: str | None = None) -> _Module:
    """Makes the model, and each module in it, run on Weft. It works in place, and returns the model.

    - `freeze`: for inference. Weights are folded and packed once, and again only if they change.
    - `quantize`: "int8" or "int4". The weights of linear layers, pointwise convolutions and embeddings are replaced by
      quantised ones. It implies `freeze`, and turns the gradients of the model's parameters off.
    """
    from ._optimize.entry import optimize

    optimize(model, freeze, quantize)
    return model


def device() -> "torch.device":
    """The best weft device. The first call registers the device with PyTorch, and builds it if that is not yet done."""
    import torch

    from ._device import registration

    registration.register()
    return torch.device("weft", 0)


def empty_cache() -> None:
    """Drops every plan, and hands the memory that no tensor uses back to the system, on every device."""
    if (module := getattr(_sys.modules.get("torch"), "weft", None)) is not None:
        module.empty_cache()  # the device keeps prepared calls too
    _native.empty_cache()


def export(
    model: "torch.nn.Module",
    example_inputs: _typing.Any,
    path: str | _os.PathLike[str],
    *,
    dynamic_axes: dict[str, dict[int, str]] | None = None,
    training: bool = True,
) -> None:
    """Writes a model's graph and weights to one safetensors file, which `weft::load` runs from C++.

    - `example_inputs`: a tensor, a tuple of positional arguments or a dict of keyword arguments. The tensors in
      any other object among them, such as a key-value cache, are stored in the file as its state.
    - `dynamic_axes`: the sizes that may vary, such as `{"input_ids": {0: "batch", 1: "length"}}`. By default, the
      first axis of each input that has the first input's batch size.
    - `training`: whether to store the training graph too, for fine-tuning.
    """
    from ._export.writer import export

    export(model, example_inputs, path, dynamic_axes, training)


def load(path: str | _os.PathLike[str]) -> "ExportedModel":
    """A file that `export` wrote, as a callable. It takes tensors by position or by name.

    It gives a dict of the outputs by name, or the tensor if the model gave a bare one.
    """
    from ._export.loading import ExportedModel

    return ExportedModel(path)


def explain(
    model: "Callable[..., _typing.Any]",
    /,
    *inputs: _typing.Any,
    html: str | _os.PathLike[str] | None = None,
    **keywords: _typing.Any,
) -> "Explanation":
    """Prints the plan that `torch.compile(backend="weft")` runs for `model(*inputs, **keywords)`, with measured times.

    It also writes it as a page, to `html` or else to a new temporary file. The backward pass is included if an output
    needs a gradient. Parameters, buffers, gradients and the random state are left as they were.
    """
    from ._inspection.explain import explain

    return explain(model, inputs, keywords, html)


def check(model: "Callable[..., _typing.Any]", /, *inputs: _typing.Any, **keywords: _typing.Any) -> "Comparison":
    """Compares `model(*inputs, **keywords)` and its gradients with eager PyTorch, and prints the first op that differs.

    The result is true if none does. Parameters, buffers, gradients and the random state are left as they were.
    """
    from ._inspection.check import check

    return check(model, inputs, keywords)


def stats() -> dict[str, int]:
    """The counters of this process.

    - `plans_built`, `plan_hits`, `plans_evicted`: what the plan cache did.
    - `plan_cache_bytes`: what it holds now.
    - `layout_copies`: activations and tangents that were copied only to change their layout.
    - `fallbacks`: ops that PyTorch ran because Weft lacks them.
    """
    return _native.stats()


def reset_stats() -> None:
    """Sets the counters to zero. Cached plans stay."""
    _native.reset_stats()
