"""Decides which nodes the engine runs, and groups them into as few engine graphs as keeps their order."""

import collections
import math

import torch
from torch.fx import Graph, Node

from .._compat import HigherOrderOperator
from .._nodes import (
    DRAW,
    aten,
    devices_of,
    has_effect,
    hints,
    is_absent,
    is_eager_by_design,
    is_getitem,
    is_mutation,
    is_view,
    source,
    tensors_in,
    value_of,
)
from .importer import obstacle, runs_on

# Checks what tracing has already checked, and on strides that the engine need not keep.
_DROPPED = (aten._assert_tensor_metadata.default,)
_CPU = torch.device("cpu")
# Draws run ahead of the engine graph that reads them, and hold their memory until then.
_MOST_BYTES_DRAWN_AHEAD = 256 << 20


def _may_draw(node: Node) -> bool:
    """A custom op or a subgraph may draw random numbers without saying so."""
    is_opaque = isinstance(node.target, HigherOrderOperator) or getattr(node.target, "namespace", "aten") != "aten"
    return is_opaque or bool(node.meta.get(DRAW))


def _bytes(node: Node) -> int:
    tensors = [tensor for tensor in tensors_in(value_of(node)) if not tensor.is_nested]
    return sum(math.prod(hints(tensor.shape)) * tensor.element_size() for tensor in tensors)


class Schedule:
    """Stages that take turns: the even ones run in Python, and each odd one is an engine graph.

    Views that the engine can take belong to no stage. Each engine graph that reads one takes it again from its base,
    and Python replays it, so a view never costs a copy.

    An engine graph runs on one device. A node goes where its result lies, and its operands are brought there.
    """

    def __init__(self, graph: Graph) -> None:
        self._nodes = [
            node
            for node in graph.nodes
            if node.op == "call_function" and node.target not in _DROPPED and not is_absent(node)
        ]
        used = [device for node in self._nodes for device in devices_of(node)]
        # For arithmetic on sizes, which can run anywhere.
        self._usual_device = next((device for device in used if device != _CPU and runs_on(device)), _CPU)
        self.obstacles: dict[Node, str] = {}
        for node in self._nodes:
            if is_eager_by_design(node):
                self.obstacles[node] = "it runs as an eager op"
            elif not is_getitem(node) and (reason := obstacle(node)):
                self.obstacles[node] = reason
        self._arrange()

    def reject(self, node: Node, reason: str) -> None:
        self.obstacles[node] = reason
        self._arrange()

    def _arrange(self) -> None:
        self.views: set[Node] = set()
        self.native: set[Node] = set()
        stages: dict[int, list[Node]] = collections.defaultdict(list)
        self.stage_of: dict[Node, int] = {}
        # The CPU goes first, since what it computes beside a device is mostly that device's scalars and masks.
        self.device_of = {1: _CPU}
        current: dict[torch.device, int] = {}
        latest, last_effect, after_writes, drawn_ahead = 0, 0, 0, 0
        for node in self._nodes:
            stage = max((self.stage_of.get(operand, 0) for operand in node.all_input_nodes), default=0)
            if is_getitem(node):
                for group in (self.views, self.native):
                    if source(node) in group:
                        group.add(node)
            elif node in self.obstacles:
                is_ordered = has_effect(node) or _may_draw(node)
                stage = max(stage, after_writes, last_effect if is_ordered else 0, latest if is_mutation(node) else 0)
                if node.meta.get(DRAW):
                    if drawn_ahead > _MOST_BYTES_DRAWN_AHEAD:
                        stage = max(stage, latest)
                    drawn_ahead = _bytes(node) + (drawn_ahead if stage < latest else 0)
                stage += stage % 2
                last_effect = stage if is_ordered else last_effect
                after_writes = stage if is_mutation(node) else after_writes
            elif is_view(node):
                self.views.add(node)
            else:
                self.native.add(node)
                # An engine graph writes to its inputs last, so a write may join any graph but must precede no reader.
                device = next(iter(devices_of(node)), self._usual_device)
                stage = max(stage, current.get(device, 1), latest if is_mutation(node) else after_writes) | 1
                while self.device_of.setdefault(stage, device) != device:
                    stage += 2
                current[device] = stage
                after_writes = stage + 1 if is_mutation(node) else after_writes
            self.stage_of[node] = stage
            latest = max(latest, stage)
            if node not in self.views:
                stages[stage].append(node)
        self.stages = dict(sorted(stages.items()))
