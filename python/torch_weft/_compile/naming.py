"""Says what a traced node is in the user's terms: its op, its module and its line of source."""

import dataclasses
import linecache
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from .._compat import OpOverload, profiler_range
from .._nodes import is_getitem, source

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_NOT_THE_USERS = (os.path.dirname(torch.__file__) + os.sep, str(Path(__file__).parents[1]) + os.sep, "<frozen ")
# How Dynamo spells the way to a module, as in L['self']._modules['layers'][0].
_ROOT = re.compile(r"^[LG](?:\['(?:self|fn)'\]|(?=\[))")
_SUBSCRIPT = re.compile(r"""(?:\.?_modules)?\[(?:'(.*?)'|"(.*?)"|(\d+))\]""")


@dataclasses.dataclass(frozen=True)
class Source:
    """A place in the user's program. What is not known is empty."""

    file: str = ""
    line: int = 0
    code: str = ""
    module: str = ""

    def __str__(self) -> str:
        place = f"{os.path.basename(self.file)}:{self.line}" if self.file else ""
        if not self.module:
            return place
        return f"{place} ({self.module})" if place else f"module {self.module}"

    def with_code(self) -> str:
        return f"{self}: {self.code}" if self.code else str(self)


def frames_in(traceback: str) -> list[tuple[str, int]]:
    return [(file, int(line)) for file, line in _FRAME.findall(traceback)]


def source_in(frames: Iterable[tuple[str, int | None]], module: str = "") -> Source:
    """The innermost of these frames, each a file and a line, that is not PyTorch's or Weft's."""
    for file, line in reversed(list(frames)):
        if line and not file.startswith(_NOT_THE_USERS):
            return Source(file, line, linecache.getline(file, line).strip(), module)
    return Source(module=module)


def source_of(node: Node) -> Source:
    """For a node of the backward pass, that of the op whose gradient it is."""
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = _ROOT.sub("", list(modules.values())[-1][0]) if modules else ""
    path = _SUBSCRIPT.sub(lambda match: "." + "".join(filter(None, match.groups())), path).lstrip(".")
    return source_in(frames_in(node.meta.get("stack_trace") or ""), path)


def op_name(target: Any) -> str:
    if isinstance(target, OpOverload):
        return str(target.overloadpacket).removeprefix("aten.").removeprefix("prims.")
    return str(getattr(target, "__name__", target))


def nodes_behind(origins: Mapping[int, Node], engine_nodes: Iterable[int]) -> list[Node]:
    nodes = (origins[index] for index in engine_nodes if index in origins)
    return list(dict.fromkeys(source(node) if is_getitem(node) else node for node in nodes))


def profiler_event(origins: Mapping[int, Node], description: str, engine_nodes: list[int]) -> Any:
    """The range that torch.profiler shows for one of the engine's steps."""
    nodes = nodes_behind(origins, engine_nodes)
    name = "+".join(dict.fromkeys(op_name(node.target) for node in nodes))
    if not name or description.startswith(("copy ", "pack ")):
        name = description.partition(" ")[0]
    return profiler_range(f"weft::{name}", {"step": description})
