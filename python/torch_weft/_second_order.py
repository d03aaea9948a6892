"""Makes a second derivative through a compiled graph raise, where it would otherwise lack the graph's term.

AOTAutograd's own refusal is reached only through a saved tensor or a tangent that needs a gradient, and what a graph
computes and saves for itself needs none.
"""

from typing import Any

import torch


class _Refusal(torch.autograd.Function):
    """Gives the first `count` tensors again, as if they were made from all."""

    @staticmethod
    def forward(context: Any, count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(context: Any, *tangents: torch.Tensor) -> Any:
        raise RuntimeError(
            "torch.compile with Weft does not support double backward: got a second derivative through a compiled "
            "graph, expected that part of the model to run uncompiled"
        )


def _leaves_behind(node: Any) -> list[torch.Tensor]:
    pending, seen = [node], {node}
    while pending:
        earlier = {edge for edge, _ in pending.pop().next_functions if edge is not None} - seen
        seen |= earlier
        pending += earlier
    return [found.variable for found in seen if type(found).__name__ == "AccumulateGrad"]


def refuse_second_derivatives(function: Any) -> None:
    """`function` is the autograd function that AOTAutograd made for one graph."""
    inner = function.backward

    def backward(context: Any, *tangents: Any) -> Any:
        gradients = inner(context, *tangents)
        if not torch.is_grad_enabled():
            return gradients
        tensors = [gradient for gradient in gradients if isinstance(gradient, torch.Tensor)]
        tied = iter(_Refusal.apply(len(tensors), *tensors, *_leaves_behind(context)) if tensors else ())
        return tuple(next(tied) if isinstance(gradient, torch.Tensor) else gradient for gradient in gradients)

    function.backward = staticmethod(backward)
