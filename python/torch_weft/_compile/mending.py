"""Rewrites the calls in Dynamo's graph that would be traced otherwise than eager PyTorch runs them on the CPU.

Most would only give other strides. But those decide what a later view shares, and where random numbers land.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._compat import memory_of, suggest_memory_format, without_dispatch_modes
from .._native import Trait
from .._nodes import hints, placeholders
from .._ops import changes_only_metadata, gives_row_major, has_trait
from .calls import called_name, example_of, graphs_in, is_plain
from .strides import axis_order, is_dense

_BATCH_NORMS: dict[Any, str] = {
    torch.batch_norm: "input weight bias running_mean running_var training momentum eps cudnn_enabled",
    torch.nn.functional.batch_norm: "input running_mean running_var weight bias training momentum eps",
}


def mend(module: GraphModule) -> None:
    for part in graphs_in(module):
        inputs = {memory_of(example) for example in map(example_of, placeholders(part.graph)) if is_plain(example)}
        calls = list(filter(_is_pytorchs, part.graph.nodes))
        mends = (functools.partial(_mend_write, inputs=inputs), _mend_dropout, _mend_batch_norm, _mend_result)
        if sum(any(mended(node) for mended in mends) for node in calls):
            part.recompile()


def _is_pytorchs(node: Node) -> bool:
    if node.op != "call_function":
        return node.op == "call_method"
    return node.target is operator.setitem or str(getattr(node.target, "__module__", "")).startswith("torch")


def _tensor(argument: Any) -> torch.Tensor | None:
    example = example_of(argument) if isinstance(argument, Node) else None
    return example if is_plain(example) else None


def _lies_as(tensor: torch.Tensor, memory_format: torch.memory_format) -> bool:
    sizes, axes = hints(tensor.shape), range(tensor.dim())
    wanted = axes if memory_format == torch.contiguous_format else [0, *axes[2:], 1]
    return [axis for axis in axis_order(tensor) if sizes[axis] > 1] == [axis for axis in wanted if sizes[axis] > 1]


def _is_traced_row_major(method: str) -> bool:
    """Tracing replaces an in-place method by its functional op, and takes that op's strides."""
    op = method[:-1] if method.endswith("_") and not changes_only_metadata(method) else ""
    return gives_row_major(op) and not has_trait(op, Trait.RANDOM) and not has_trait(op, Trait.LEFT_TO_PYTORCH)


def _mend_write(node: Node, inputs: set[int]) -> bool:
    """A tensor keeps its strides when it is written to."""
    name, written = called_name(node), _tensor(node.kwargs.get("out", next(iter(node.args), None)))
    if written is None or not is_dense(written) or _lies_as(written, torch.contiguous_format):
        return False
    # A write by index to an input has to stay one, or it would cost the whole input.
    is_partial = has_trait(name[:-1], Trait.WRITES_BY_INDEX) and memory_of(written) in inputs
    if node.op == "call_method" and _is_traced_row_major(name) and not is_partial:
        node.op, node.target, node.args = "call_function", _write_to_self, (name, *node.args)
    elif name == "setitem" and getattr(_tensor(node.args[1]), "dtype", None) == torch.bool:
        node.target, node.args = _write_to_self, ("__setitem__", *node.args)
    elif node.op == "call_function" and "out" in node.kwargs and example_of(node) is written:
        node.target = _writing_to_out(node.target, name)
    else:
        return False
    return True


def _write_to_self(method: str, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    twin = x.clone()
    getattr(twin, method)(*args, **kwargs)
    return x.copy_(twin)


def _writing_to_out(function: Any, name: str) -> Callable[..., torch.Tensor]:
    def write_to_out(*args: Any, out: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        if name in ("rand", "randn"):
            return (out.uniform_ if name == "rand" else out.normal_)(generator=kwargs.get("generator"))
        if name == "randint":
            bounds: Any = [number for number in (*args, kwargs.get("high")) if isinstance(number, int | torch.SymInt)]
            return out.random_(kwargs.get("low", [0, *bounds][-2]), bounds[-1], generator=kwargs.get("generator"))
        return out.copy_(function(*args, out=out.clone(), **kwargs))

    return write_to_out


def _mend_dropout(node: Node) -> bool:
    """Tracing has a formula of its own for complex numbers, which draws another mask."""
    x = _tensor(next(iter(node.args), None))
    if called_name(node) != "dropout" or x is None or not x.is_complex() or example_of(node) is x:
        return False
    dropout: Any = node.target

    def complex_dropout(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return x * dropout(torch.ones_like(x.real), *args, **kwargs)

    node.target = complex_dropout
    return True


def _mend_batch_norm(node: Node) -> bool:
    """On its way to cuDNN, PyTorch updates a contiguous copy of the running statistics, and drops it."""
    if node.target not in _BATCH_NORMS:
        return False
    norm: Any = node.target
    given = {**dict(zip(_BATCH_NORMS[norm].split(), node.args, strict=False)), **node.kwargs}
    statistics = {name: _tensor(given.get(name)) for name in ("running_mean", "running_var")}
    strided = [name for name, x in statistics.items() if x is not None and x.is_cuda and not x.is_contiguous()]
    if not strided or not given.get("training"):
        return False

    def batch_norm_on_copies(**named: Any) -> Any:
        copies = {name: named[name].contiguous() for name in strided}
        result = norm(**{**named, **copies})
        for name, copy in copies.items():
            named[name].copy_(copy)
        return result

    node.target, node.args, node.kwargs = batch_norm_on_copies, (), given
    return True


def _mend_result(node: Node) -> bool:
    name, x, result = called_name(node), _tensor(next(iter(node.args), None)), _tensor(node)
    if not has_trait(name, Trait.MISTRACED_STRIDES) or x is None or result is None:
        return False
    if result is x or x.device.type not in ("cpu", "weft"):
        return False
    is_flattened = name == "roll" and not (node.args[2:] or "dims" in node.kwargs)
    with without_dispatch_modes():
        suggested = suggest_memory_format(torch.empty_strided(hints(x.shape), hints(x.stride()), device="meta"))
    memory_format = torch.contiguous_format if gives_row_major(name) or is_flattened else suggested
    if _lies_as(result, memory_format):
        return False
    with node.graph.inserting_after(node):
        laid_out = node.graph.call_method("contiguous", (node,), {"memory_format": memory_format})
    laid_out.meta = node.meta.copy()
    node.replace_all_uses_with(laid_out, lambda user: user is not laid_out)
    return True
