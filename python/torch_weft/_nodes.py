"""Questions about the nodes of AOTAutograd's graphs. None of them adds a guard."""

import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from ._compat import OpOverload, formal_arguments, is_mutable

aten = torch.ops.aten

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Stands for a size that depends on the data.
_GUESSED_SIZE = 16
# Keys of a node's meta. These nodes run as eager ops by design, and so are no fall-backs.
DRAW = "weft_draw"
PARTIAL_WRITE = "weft_partial_write"
# Each with its gradient. Those that are not made the engine's are left to PyTorch's kernels, which use tensor cores.
CUDA_ATTENTION = {
    aten._scaled_dot_product_flash_attention.default: aten._scaled_dot_product_flash_attention_backward.default,
    aten._scaled_dot_product_efficient_attention.default: aten._scaled_dot_product_efficient_attention_backward.default,
    aten._scaled_dot_product_cudnn_attention.default: aten._scaled_dot_product_cudnn_attention_backward.default,
}


def value_of(node: Node) -> Any:
    """The fake tensor, symbolic number or tuple that the node gave when it was traced."""
    return node.meta.get("val")


def is_tensor(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor)


def is_number(node: Node) -> bool:
    return isinstance(value_of(node), (*SYMBOLIC, int, float))


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def source(node: Node) -> Node:
    """The first argument: what a view looks at, a getitem takes apart, or a copy_ writes to."""
    first = node.args[0]
    assert isinstance(first, Node)
    return first


def is_absent(node: Node) -> bool:
    """A result that its op leaves undefined, such as a gradient that was not asked for."""
    if not is_getitem(node) or value_of(node) is not None:
        return False
    results, index = value_of(source(node)), node.args[1]
    return isinstance(results, (list, tuple)) and isinstance(index, int) and results[index] is None


def is_view(node: Node) -> bool:
    if is_getitem(node):
        return is_view(source(node))
    return isinstance(node.target, OpOverload) and (node.target.is_view or node.target is aten._unsafe_view.default)


def base_of(node: Node, stop: Container[Node] = ()) -> Node:
    while is_view(node) and node not in stop:
        node = source(node)
    return node


def is_mutation(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and is_mutable(node.target)


def updates_input(node: Node) -> bool:
    return node.target is aten.copy_.default and source(node).op == "placeholder"


def is_bookkeeping(node: Node) -> bool:
    """It takes results apart or asks for a size, and so moves no data."""
    return is_getitem(node) or str(node.target).startswith("aten.sym_")


def has_effect(node: Node) -> bool:
    """It has to run even if nothing reads its result."""
    return node.op == "call_function" and node.is_impure(impure_random=False)


def is_random(node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    named = arguments(node)
    # The device's generator moves with each of these ops, even one that turns out to need no numbers.
    is_off = False in (named.get("train"), named.get("training")) and not is_on_weft(node)
    return named.get("dropout_p") != 0 and not is_off


def is_cuda_attention(node: Node) -> bool:
    return any(node.target in pair for pair in CUDA_ATTENTION.items())


def is_eager_by_design(node: Node) -> bool:
    return bool(node.meta.get(DRAW) or node.meta.get(PARTIAL_WRITE)) or is_cuda_attention(node)


def is_tangent(node: Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)


def is_token(node: Node) -> bool:
    """It only keeps the backward pass's effects in order. It is traced as a tensor, but may be passed as None."""
    return node.op == "placeholder" and str(node.target).startswith("tangents_token")


def by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """An op's arguments, in the order of its schema, with the defaults filled in."""
    return {
        formal.name: args[index] if index < len(args) else kwargs.get(formal.name, formal.default_value)
        for index, formal in enumerate(formal_arguments(op))
    }


def arguments(node: Node) -> dict[str, Any]:
    assert isinstance(node.target, OpOverload)
    return by_name(node.target, node.args, node.kwargs)


def placeholders(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def size_inputs(graph: Graph) -> dict[Any, Node]:
    """The inputs that are sizes, by their symbols."""
    return {value_of(node).node.expr: node for node in placeholders(graph) if isinstance(value_of(node), torch.SymInt)}


def results(graph: Graph) -> list[Any]:
    (output,) = graph.find_nodes(op="output")
    return list(output.args[0])


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def devices_of(node: Node) -> list[torch.device]:
    """Those of its results, and then those of its operands."""
    return [tensor.device for tensor in tensors_in([value_of(item) for item in (node, *node.all_input_nodes)])]


def is_on_weft(node: Node) -> bool:
    return any(device.type == "weft" for device in devices_of(node))


def is_guessed(number: Any) -> bool:
    return isinstance(number, SYMBOLIC) and number.node.hint is None


def hint(number: Any) -> Any:
    """The value that a symbolic number had when it was traced, or a guess if it depends on the data."""
    if not isinstance(number, SYMBOLIC):
        return number
    if not is_guessed(number):
        return number.node.pytype(number.node.hint)
    environment: Any = number.node.shape_env
    expression = number.node.expr
    known = environment.backed_var_to_val if hasattr(environment, "backed_var_to_val") else environment.var_to_val
    values = {symbol: known.get(symbol, _GUESSED_SIZE) for symbol in expression.free_symbols}
    return number.node.pytype(expression.subs(values))


def hints(numbers: Any) -> list[int]:
    return [hint(number) for number in numbers]
