"""Questions about the nodes of Dynamo's graphs, which hold the calls as the program made them."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._compat import FakeTensor


def graphs_in(module: GraphModule) -> list[GraphModule]:
    """Itself, and the bodies of its checkpoints, custom functions and other higher-order ops."""
    return [part for part in module.modules() if isinstance(part, GraphModule)]


def called_name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def is_plain(example: Any) -> bool:
    """It stands for a tensor whose memory its strides describe."""
    return type(example) is FakeTensor and example.layout == torch.strided and not example.is_nested
