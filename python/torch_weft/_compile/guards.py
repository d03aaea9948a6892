"""A guard that Dynamo leaves out, and without which a compiled graph could be reused wrongly."""

import torch
from torch.fx import GraphModule, Node

from .._compat import guard_storage_offset
from .._nodes import placeholders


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
        example = node.meta.get("example_value")
        if isinstance(example, torch.Tensor) and example.layout == torch.strided:
            guard_storage_offset(node)
