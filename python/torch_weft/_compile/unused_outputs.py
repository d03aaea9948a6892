"""An output that the loss does not use, such as a language model's logits, gets a tangent that takes no memory.

Autograd would fill a whole tensor with zeros. Weft reads a tangent through any strides, so one zero serves.
"""

from typing import Any

import torch

from .._compat import before_compiled_autograd

FEWEST_ELEMENTS = 1 << 20


def spare_zero_tangents(function: Any) -> None:
    """`function` is the autograd function that AOTAutograd made for one graph."""
    inner_forward, inner_backward = function.forward, function.backward

    def forward(context: Any, *args: Any) -> Any:
        outputs = inner_forward(context, *args)
        context.weft_outputs = None
        tensors = [each for each in outputs if isinstance(each, torch.Tensor)]
        are_plain = all(type(each) is torch.Tensor and each.layout == torch.strided for each in tensors)
        if len(tensors) > 1 and are_plain and any(each.numel() >= FEWEST_ELEMENTS for each in tensors):
            wanted = set(map(id, tensors)) - set(map(id, context.non_differentiable or ()))
            context.weft_outputs = [(x.shape, x.dtype, x.device) if id(x) in wanted else None for x in outputs]
            context.set_materialize_grads(False)
        return outputs

    def backward(context: Any, *tangents: Any) -> Any:
        if context.weft_outputs is None:
            return inner_backward(context, *tangents)
        # Newer versions of PyTorch pass one list, which the callee empties.
        is_boxed = isinstance(tangents[0], list)
        filled = tangents[0] if is_boxed else list(tangents)
        for index, output in enumerate(context.weft_outputs):
            if output is not None and filled[index] is None:
                sizes, dtype, device = output
                filled[index] = torch.zeros((), dtype=dtype, device=device).expand(sizes)
        return inner_backward(context, filled) if is_boxed else inner_backward(context, *filled)

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)
    # It takes no missing tangents.
    before_compiled_autograd(function, lambda context: context.set_materialize_grads(True))
