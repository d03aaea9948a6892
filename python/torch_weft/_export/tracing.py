"""Traces one mode of a model, on fake tensors, into a functional graph of ATen ops."""

import contextlib
import dataclasses
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .._compat import (
    FakeTensorMode,
    current_value,
    exporting,
    functional,
    functionalising,
    memory_of,
    size_symbol,
    weight_tables,
)
from .._compile.whole_ops import keeping_ops_whole
from .._journal import Journal
from .._native import Role
from .._nodes import placeholders, results
from .._quantized import QuantizedWeight
from .._snapshot import Snapshot
from .conditions import Conditions
from .interception import Gradients, StandIns, refuse_backward_hooks
from .modes import in_mode
from .repeats import ValueNumbers
from .signature import Inputs, Weight, held_tensors, named_tensors, parameters_of

_STATEFUL = (
    "the model keeps state in Python from one call to the next, and its second call does other work than its first. "
    "Expected such state in a buffer or an input; if the first call only sets the model up, call it once before"
)


@dataclasses.dataclass
class TracedModel:
    """The graph takes the inputs and then the weights. It gives the outputs, and then the updated weights."""

    module: GraphModule
    outputs: list[str]
    updates: list[int]
    conditions: Conditions


def traced_sizes(inputs: Inputs, ones: Collection[str]) -> dict[str, int]:
    """At a size of 0 or 1 much code takes a path that fits no other size."""
    return {axis: 1 if axis in ones else max(size, 2) for axis, size in inputs.axes.items()}


def trace(
    model: torch.nn.Module, inputs: Inputs, weights: Sequence[Weight], ones: Collection[str], training: bool
) -> TracedModel:
    """The axes in `ones` have size 1, and the others may vary. The model is left as it was."""
    with in_mode(model, training) as switch:
        torch.rand((), device="cpu")  # so that any seed which the model sets is a change
        calls = _Calls(model, inputs, weights)
        if calls.is_trainable:
            refuse_backward_hooks(model)
        try:
            module, symbols, environment = _trace_calls(calls, inputs, weights, ones)
            if generator := calls.snapshot.moved_generator():
                raise NotImplementedError(
                    f"the model draws from or seeds {generator} in Python, and a file would hold one outcome for "
                    "good; expected only random ops such as torch.rand"
                )
        finally:
            calls.snapshot.restore()
        calls.keep_first(module)
        _refuse_stale_constants(module, calls, weights, switch)
    conditions = Conditions(list(inputs.axes), symbols, environment, module.graph)
    return TracedModel(module, calls.outputs, calls.updates, conditions)


class _Calls:
    """The function that is traced: one call of the model, and a second if the first changed a Python object.

    A graph holds no such state. So if the second call does other work, the file would be right only once.
    """

    def __init__(self, model: torch.nn.Module, inputs: Inputs, weights: Sequence[Weight]) -> None:
        self._model, self._inputs, self._weights = model, inputs, weights
        self.is_trainable = any(weight.role == Role.PARAMETER for weight in weights)
        self.real = _members(model) | inputs.state
        self._tables = [(table, dict(table)) for module in model.modules() for table in weight_tables(module)]
        self.outputs: list[str] = []
        self.updates: list[int] = []
        self.snapshot = Snapshot()
        for root in (model, *inputs.objects.values()):
            self.snapshot.note(root)
        self.snapshot.note_code()

    def __call__(self, *fakes: torch.Tensor) -> list[torch.Tensor]:
        count = len(self._inputs.examples)
        named, changed = self._call(fakes[:count], fakes[count:])
        self.outputs, self.updates = list(named), list(changed)
        first = [*named.values(), *changed.values()]
        if not self.snapshot.has_changed():
            return first
        # These mark where the second call starts in the graph, and its inputs.
        start, *again = map(current_value, [torch.zeros(()), *(functional(fake).clone() for fake in fakes[:count])])
        named, changed = self._call(again, fakes[count:])
        if (list(named), list(changed)) != (self.outputs, self.updates):
            raise NotImplementedError(_STATEFUL)
        return [*first, start, *again, *named.values(), *changed.values()]

    def keep_first(self, module: GraphModule) -> None:
        """Compares the calls, and leaves the graph with the first one's outputs."""
        nodes, count, given = results(module.graph), len(self.outputs) + len(self.updates), len(self._inputs.examples)
        if len(nodes) == count:
            return
        first, (start, *again), second = nodes[:count], nodes[count : count + 1 + given], nodes[count + 1 + given :]
        numbers = ValueNumbers(module)
        if numbers.of_call(None, placeholders(module.graph)[:given], first) != numbers.of_call(start, again, second):
            raise NotImplementedError(_STATEFUL)
        module.graph.output_node().args = (first,)

    def _call(
        self, given: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]
    ) -> tuple[dict[str, torch.Tensor], dict[int, torch.Tensor]]:
        tensors = dict(zip(self._inputs.examples, map(functional, given), strict=True))
        stand_ins = zip(self._weights, map(functional, weights), strict=True)
        by_name = {name: tensor for weight, tensor in stand_ins for name in weight.names}
        by_id = {id(self.real[name]): tensor for name, tensor in by_name.items()}
        gradients = Gradients(by_name.values())
        by_id |= _put_weights(self._model, by_name)
        with (
            gradients if self.is_trainable else contextlib.nullcontext(),
            StandIns(by_id, self.snapshot, self._call.__code__),
        ):
            result = self._inputs.call(self._model, tensors)
        left_out: dict[str, Any] = {}
        named = named_tensors(result, "" if _has_names(result) else "output", left_out)
        if left_out and not named:
            raise TypeError(
                f"got a {type(result).__name__} from the model, expected tensors, or mappings, lists or tuples of them"
            )
        named = {name: by_id.get(id(tensor), tensor) for name, tensor in named.items()}
        gradients.check_outputs(named.values() if self.is_trainable else ())
        for (name, tensor), fake in zip(tensors.items(), given, strict=True):
            if current_value(tensor) is not fake:
                raise NotImplementedError(f"the model writes to its input {name!r}, expected it to work on a clone")
        now = _members(self._model)
        for name, each in self._inputs.objects.items():
            now |= {way: by_id.get(id(tensor), tensor) for way, tensor in held_tensors(each, name).items()}
        if made := sorted(
            way for way in now.keys() - self.real.keys() if way.partition(".")[0] in self._inputs.objects
        ):
            raise NotImplementedError(
                f"the model makes {made[0]!r}, expected state that is there; call the model once before"
            )
        changed = _changed_weights(now, self._weights, weights)
        for table, before in self._tables:
            table.update(before)
        for name in self._inputs.state:
            if now[name] is not by_name[name]:
                raise NotImplementedError(
                    f"the model replaces {name!r}, expected state of fixed sizes that it writes in place"
                )
        return {name: current_value(tensor) for name, tensor in named.items()}, changed


def _trace_calls(
    calls: _Calls, inputs: Inputs, weights: Sequence[Weight], ones: Collection[str]
) -> tuple[GraphModule, dict[str, Any], ShapeEnv]:
    """Also gives the symbol of each axis that may vary, and what was assumed of them."""
    environment = ShapeEnv()
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        exporting(),
        keeping_ops_whole(),
        FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True),
    ):
        sizes = traced_sizes(inputs, ones)
        symbols = {
            axis: size_symbol(environment, f"axis{index}", size)
            for index, (axis, size) in enumerate(sizes.items())
            if axis not in ones
        }
        varying = {axis: environment.create_symintnode(symbols[axis], hint=sizes[axis]) for axis in symbols}
        bound: dict[Any, Any] = sizes | varying
        fakes = [
            torch.empty([bound.get(size, size) for size in inputs.sizes[name]], dtype=tensor.dtype, device="cpu")
            for name, tensor in inputs.examples.items()
        ]
        for weight in weights:
            fake = torch.empty_strided(
                weight.tensor.shape, weight.tensor.stride(), dtype=weight.tensor.dtype, device="cpu"
            )
            fakes.append(fake.requires_grad_(weight.role == Role.PARAMETER))
        with functionalising():
            # The default table turns detach into alias, which gradients pass through.
            module = make_fx(lambda *tensors: calls(*tensors), decomposition_table={})(*fakes)
    return module, symbols, environment


def _members(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return parameters_of(model) | dict(model.named_buffers(remove_duplicate=False))


def _put_weights(model: torch.nn.Module, by_name: Mapping[str, torch.Tensor]) -> dict[int, torch.Tensor]:
    """Gives what stands for each quantised weight, by its id."""
    quantized: dict[int, torch.Tensor] = {}
    for prefix, module in model.named_modules():
        for table in weight_tables(module):
            for key, weight in table.items():
                name = f"{prefix}.{key}" if prefix else key
                table[key] = by_name.get(name, weight)
                if isinstance(weight, QuantizedWeight):
                    stand_in = QuantizedWeight(by_name[f"{name}.codes"], by_name[f"{name}.scales"], *weight.settings)
                    table[key] = quantized.setdefault(id(weight), stand_in)
    return quantized


def _refuse_stale_constants(module: GraphModule, calls: _Calls, weights: Sequence[Weight], switch: Journal) -> None:
    """A constant in the file does not follow the weights that it came from, once they are trained or updated."""
    changing = {
        weight.names[0]: calls.real[weight.names[0]]
        for index, weight in enumerate(weights)
        if weight.role == Role.PARAMETER or index in calls.updates
    }
    starts: dict[int, str] = {}
    for name in (weight.names[0] for weight in weights if weight.tensor.numel()):
        other = starts.setdefault(calls.real[name].data_ptr(), name)
        if other != name and (name in changing or other in changing):
            raise NotImplementedError(f"{other!r} and {name!r} see one memory in two ways, and a file would part them")
    memories = {memory_of(tensor): name for name, tensor in changing.items()}
    for node in module.graph.find_nodes(op="get_attr"):
        constant = operator.attrgetter(node.target)(module)
        if not isinstance(constant, torch.Tensor):
            continue
        if shared := memories.get(memory_of(constant)):
            raise NotImplementedError(f"the model keeps a view of {shared!r}, which would not follow it in a file")
        is_derived = constant.grad_fn is not None or (switch.variables and switch.has_made(constant))
        if calls.is_trainable and is_derived:
            raise NotImplementedError(
                f"the model reads a tensor of sizes {list(constant.shape)} that was computed from its parameters "
                "outside forward, and would not follow them in a file"
            )


def _changed_weights(
    now: Mapping[str, torch.Tensor], weights: Sequence[Weight], fakes: Sequence[torch.Tensor]
) -> dict[int, torch.Tensor]:
    """The new values of those that were written to, or assigned."""
    changed = {}
    for index, (weight, fake) in enumerate(zip(weights, fakes, strict=True)):
        if len({id(now.get(name)) for name in weight.names}) > 1:
            raise NotImplementedError(f"the model assigns to one of the tied weights {weight.names}, and so parts them")
        value = current_value(now.get(weight.names[0]))
        if value is fake:
            continue
        if value is None or value.dtype != fake.dtype or value.shape != fake.shape:
            raise NotImplementedError(f"the model changes the dtype or sizes of its weight {weight.names[0]!r}")
        changed[index] = value
    return changed


def _has_names(result: Any) -> bool:
    return isinstance(result, Mapping) or hasattr(result, "_fields") or dataclasses.is_dataclass(result)
