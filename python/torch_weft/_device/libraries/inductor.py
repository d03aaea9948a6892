"""Plain `torch.compile(model)` goes to Inductor, which has no code for the device. Such graphs go to Weft instead."""

import functools
from typing import Any

import torch

from ..._compat import tree_leaves
from ..._compile.backend import compile_graph


def adapt(module: Any) -> None:
    inductor = module.compile_fx

    @functools.wraps(inductor)
    def compile_fx(model_: Any, example_inputs_: Any, *args: Any, **kwargs: Any) -> Any:
        nodes = model_.graph.nodes if isinstance(model_, torch.fx.GraphModule) else ()
        values = tree_leaves([node.meta.get("example_value") for node in nodes])
        if any(isinstance(value, torch.Tensor) and value.device.type == "weft" for value in values):
            return compile_graph(model_, example_inputs_)
        return inductor(model_, example_inputs_, *args, **kwargs)

    module.compile_fx = compile_fx
