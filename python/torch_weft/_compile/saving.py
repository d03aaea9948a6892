"""What `torch.compile(...).aot_compile` gets from the back end, and can save.

That is Dynamo's graph. A plan depends on the processor and the threads, so it is made where the graph is loaded.
"""

import pickle
from typing import Any

import torch
from torch.fx import GraphModule

from .._compat import graph_from_bytes, graph_to_bytes, serializable_callable


class SaveableGraph(serializable_callable()):  # type: ignore[misc]
    def __init__(self, graph: bytes, freeze: bool) -> None:
        self._parts = graph, freeze
        self._run = torch.compile(graph_from_bytes(graph), backend="weft", fullgraph=True, options={"freeze": freeze})

    @classmethod
    def of(cls, module: GraphModule, freeze: bool) -> "SaveableGraph":
        return cls(graph_to_bytes(module), freeze)

    @classmethod
    def serialize_compile_artifacts(cls, saved: "SaveableGraph") -> bytes:
        return saved.as_bytes()

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "SaveableGraph":
        return cls(*pickle.loads(data))

    def as_bytes(self) -> bytes:
        return pickle.dumps(self._parts)

    def __call__(self, *args: Any) -> Any:
        return self._run(*args)
