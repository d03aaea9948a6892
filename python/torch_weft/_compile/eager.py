"""Finds the calls that AOTAutograd's graph would get wrong, and runs Dynamo's graph op by op for them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx import GraphModule

from .._compat import FakeTensor, is_being_compiled, is_in_dual_level, is_in_fake_mode
from .calls import called_name, graphs_in
from .overlaps import InputOverlaps
from .program import announce

_FORWARD_MODE = ("a graph under forward-mode differentiation", "compiling it would drop its tangents")
_OVERLAP = ("a graph that writes to an input", "its inputs overlap in memory otherwise than when it was compiled")


def run_eagerly(module: GraphModule, fallback: tuple[str, str], *args: Any) -> Any:
    # The device runs each op itself, and counts those that it cannot.
    if not any(isinstance(arg, torch.Tensor) and arg.device.type == "weft" for arg in args):
        announce([fallback])
    return module(*args)


def has_tangent(value: Any) -> bool:
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_dense and forward_ad.unpack_dual(value).tangent is not None


def _makes_duals(module: GraphModule) -> bool:
    return any(called_name(node).endswith("make_dual") for part in graphs_in(module) for node in part.graph.nodes)


def with_eager_cases(
    compiled: Callable[..., Any], module: GraphModule, examples: Sequence[Any], overlaps: InputOverlaps | None
) -> Callable[..., Any]:
    """Dynamo's guards see none of these cases."""
    may_be_fake = any(isinstance(example, FakeTensor) for example in examples)
    makes_duals = _makes_duals(module)

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        if is_in_fake_mode() or (may_be_fake and any(isinstance(arg, FakeTensor) for arg in args)):
            # There is nothing to compute. While DistributedDataParallel splits a graph, AOTAutograd sees to that.
            return compiled(*args) if is_being_compiled() else module(*args)
        if is_in_dual_level() and (makes_duals or any(map(has_tangent, args))):
            return run_eagerly(module, _FORWARD_MODE, *args)
        if overlaps is not None and not overlaps.are_as_traced(args):
            return run_eagerly(module, _OVERLAP, *args)
        return compiled(*args)

    return run
