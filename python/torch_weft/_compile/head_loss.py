"""A linear layer whose result only a cross-entropy reads runs in blocks of rows, so that its logits are never whole.

The loss is one number, so each block's gradients are known up to a factor as soon as its logits are. They are made
then, and no product is computed twice.
"""

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .._nodes import hints
from .calls import called_name, example_of, is_plain

_PARAMETERS = "input target weight size_average ignore_index reduce reduction label_smoothing"
_RESHAPES = ("view", "reshape", "flatten")
_CONVERSIONS = ("float", "to", "contiguous")
LOGITS_IN_A_BLOCK = 1 << 24
# Each block reads the whole weight, and writes its gradient.
FEWEST_ROWS = 256
_MOST_BLOCKS = 32


def block_head_losses(module: GraphModule) -> None:
    losses = module.graph.find_nodes(op="call_function", target=F.cross_entropy)
    if sum(map(_rewrite, losses)):
        module.recompile()


def _rewrite(loss: Node) -> bool:
    given: Any = {**dict(zip(_PARAMETERS.split(), loss.args, strict=False)), **loss.kwargs}
    unusual = (given.get(name) is not None for name in ("weight", "size_average", "reduce"))
    if any(unusual) or given.get("label_smoothing", 0) != 0 or given.get("reduction", "mean") not in ("mean", "sum"):
        return False
    logits, target = example_of(given["input"]), example_of(given["target"])
    if not (
        is_plain(logits) and logits.is_cpu and logits.dim() == 2 and is_plain(target) and target.dtype == torch.int64
    ):
        return False
    rows, classes = hints(logits.shape)
    blocks = min(math.ceil(rows * classes / LOGITS_IN_A_BLOCK), rows // FEWEST_ROWS, _MOST_BLOCKS)
    chain = _way_to_linear(given["input"]) if blocks > 1 else None
    if chain is None or example_of(loss).dtype != logits.dtype:
        return False
    linear = chain[-1]
    operands: Any = {**dict(zip(("input", "weight", "bias"), linear.args, strict=False)), **linear.kwargs}
    if not all(map(is_plain, map_arg([x for x in operands.values() if x is not None], example_of))):
        return False
    if example_of(operands["weight"]).dim() != 2 or not _is_undisturbed(linear, loss):
        return False
    graph, x = loss.graph, operands["input"]
    with graph.inserting_before(loss):
        for step in reversed(chain):
            x = graph.call_function(operator.getitem, (x, step.args[1])) if step.target is operator.getitem else x
    settings = (example_of(linear).dtype, logits.dtype, given.get("ignore_index", -100), given.get("reduction", "mean"))
    loss.target, loss.kwargs = head_loss, {}
    loss.args = (x, operands["weight"], operands.get("bias"), given["target"], blocks, *settings)
    for step in chain:
        graph.erase_node(step)
    return True


def _way_to_linear(node: Node) -> list[Node] | None:
    """From the logits back, through steps that keep each row whole and that nothing else reads."""
    chain, classes, may_reshape = [], example_of(node).shape[-1], True
    while (
        len(node.users) == 1 and is_plain(example_of(node)) and hints(example_of(node).shape[-1:]) == hints([classes])
    ):
        chain.append(node)
        if node.target is F.linear:
            return chain
        name, operand = called_name(node), node.args[0] if node.args else None
        if node.target is operator.getitem and _slices_rows(node):
            may_reshape = False
        elif (
            not isinstance(operand, Node)
            or node.op != "call_method"
            or name not in (*_CONVERSIONS, *_RESHAPES * may_reshape)
        ):
            return None
        assert isinstance(operand, Node)
        before, after = example_of(operand), example_of(node)
        if after.dtype not in (before.dtype, torch.promote_types(before.dtype, torch.float32)) or not before.is_cpu:
            return None
        node = operand
    return None


def _slices_rows(node: Node) -> bool:
    operand: Any = node.args[0]
    index: Any = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    if not is_plain(example_of(operand)) or not all(isinstance(item, slice) or item is ... for item in index):
        return False
    return index[-1] in (slice(None), ...) or (... not in index and len(index) < example_of(operand).dim())


def _is_undisturbed(linear: Node, loss: Node) -> bool:
    """The product moves to the loss, so nothing between them may write to a tensor or switch gradients."""
    node = linear.next
    while node is not loss:
        name = called_name(node)
        is_in_place = (name.endswith("_") and not name.endswith("__")) or node.target in _WRITING_OPERATORS
        if is_in_place or "grad" in name or {"out", "inplace"} & node.kwargs.keys():
            return False
        node = node.next
    return True


_WRITING_OPERATORS = {
    operator.setitem,
    *(getattr(operator, f"i{name}") for name in ("add", "sub", "mul", "truediv", "pow")),
}


def head_loss(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    target: torch.Tensor,
    blocks: int,
    product_dtype: torch.dtype,
    loss_dtype: torch.dtype,
    ignored: int,
    reduction: str,
) -> torch.Tensor:
    operands = [None if each is None else each.to(product_dtype) for each in (x.reshape(-1, x.shape[-1]), weight, bias)]
    wanted = [torch.is_grad_enabled() and each is not None and each.requires_grad for each in operands]
    with torch.autocast("cpu", enabled=False):
        total = _SummedLoss.apply(*operands, target, blocks, ignored, wanted)  # type: ignore[no-untyped-call]
    return (total / (target != ignored).sum() if reduction == "mean" else total).to(loss_dtype)  # type: ignore[no-any-return]


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, target: Any, blocks: int, ignored: int, wanted: Any
    ) -> Any:
        wide = torch.promote_types(x.dtype, torch.float32)
        classes = torch.arange(weight.shape[0], dtype=wide if weight.shape[0] <= 2**24 else torch.int64, device="cpu")
        total: Any = 0
        by_x, by_weight, by_bias = [], total, total
        for index in range(blocks):
            rows = slice(x.shape[0] * index // blocks, x.shape[0] * (index + 1) // blocks)
            log_probabilities = F.linear(x[rows], weight, bias).to(wide).log_softmax(1)
            total = total + F.nll_loss(log_probabilities, target[rows], ignore_index=ignored, reduction="sum")
            labels = target[rows, None]
            slopes = log_probabilities.exp() - (classes == labels.to(classes.dtype)).to(wide)
            slopes = (slopes * (labels != ignored).to(wide)).to(x.dtype)
            by_x += [slopes @ weight] if wanted[0] else []
            by_weight = by_weight + (slopes.T @ x[rows]).to(wide) if wanted[1] else None
            by_bias = by_bias + slopes.sum(0, dtype=wide) if wanted[2] else None
        ctx.dtype = x.dtype
        ctx.save_for_backward(torch.cat(by_x) if by_x else None, by_weight, by_bias)
        return total

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        # With no target to count, the factor is infinite and the gradients are zeros.
        scaled = [x if x is None else torch.where(x == 0, 0, x * grad).to(ctx.dtype) for x in ctx.saved_tensors]
        return *scaled, None, None, None, None
