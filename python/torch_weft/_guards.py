"""A guard that Dynamo leaves out, and without which a compiled graph could be reused wrongly."""

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch.fx import GraphModule, Node

from ._nodes import placeholders


def _takes_absolute_offset(node: Node) -> bool:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if not node.op.startswith("call_") or not name.startswith("as_strided"):
        return False
    position = 4 if name.startswith("as_strided_scatter") else 3
    return any(offset is not None for offset in (node.kwargs.get("storage_offset"), *node.args[position:]))


def guard_storage_offsets(module: GraphModule) -> None:
    """An explicit offset in as_strided counts from the start of a storage, so it matters where the inputs begin."""
    # The bodies of checkpoints and of other higher-order ops are graphs of their own, which read the same inputs.
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    if not any(_takes_absolute_offset(node) for graph in graphs for node in graph.nodes):
        return
    for node in placeholders(module.graph):
        origin, example = getattr(node, "_dynamo_source", None), node.meta.get("example_value")
        if origin is not None and isinstance(example, torch.Tensor) and example.layout == torch.strided:
            offset = TensorPropertySource(origin, TensorProperty.STORAGE_OFFSET)
            install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))
