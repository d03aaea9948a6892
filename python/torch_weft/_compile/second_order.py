"""Makes a second derivative through a compiled graph raise, where it would otherwise lack the graph's term.

AOTAutograd's own refusal is reached only through a saved tensor or a tangent that needs a gradient, and what a graph
computes and saves for itself needs none.
"""

from typing import Any

import torch


class _Refusal(torch.autograd.Function):
    """Gives the first `count` tensors again, as if they were made from all."""

    @staticmethod
    def forward(context: Any, count: int, *tensors: Any) -> tuple[torch.Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(context: Any, *tangents: torch.Tensor) -> Any:
        raise RuntimeError(
            "torch.compile with Weft does not support double backward: got a second derivative through a compiled "
            "graph, expected that part of the model to run uncompiled"
        )


class _Anchor(torch.autograd.Function):
    """An empty tensor that is made from these, and keeps none of their memory."""

    @staticmethod
    def forward(context: Any, *tensors: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, dtype=torch.float32, device="cpu")


def refuse_second_derivatives(function: Any) -> None:
    """`function` is the autograd function that AOTAutograd made for one graph."""
    inner_forward, inner_backward = function.forward, function.backward

    def forward(context: Any, *args: Any) -> Any:
        # The backward pass finds the inputs that are leaves by itself, but has no tensor for the others.
        computed = [arg for arg in args if isinstance(arg, torch.Tensor) and not arg.is_leaf]
        context.weft_anchor = None
        if computed:
            with torch.enable_grad():
                context.weft_anchor = _Anchor.apply(*computed)
        return inner_forward(context, *args)

    def backward(context: Any, *tangents: Any) -> Any:
        gradients = inner_backward(context, *tangents)
        if not torch.is_grad_enabled():
            return gradients
        tensors = [gradient for gradient in gradients if isinstance(gradient, torch.Tensor)]
        leaves = [edge.variable for edge, _ in context.next_functions if hasattr(edge, "variable")]
        tied = iter(_Refusal.apply(len(tensors), *tensors, *leaves, context.weft_anchor) if tensors else ())
        return tuple(next(tied) if isinstance(gradient, torch.Tensor) else gradient for gradient in gradients)

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)
