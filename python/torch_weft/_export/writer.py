"""`torch_weft.export`: traces a model in both modes, and hands its graphs and weights to the engine's writer."""

import itertools
import operator
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node

from .. import _native
from .._compat import OpOverload, uncompiled
from .._compile.importer import DTYPES, ITEM, Importer, needs_count, obstacle, operand_obstacle
from .._nodes import arguments, aten, hints, is_absent, is_mutation, is_tensor, placeholders, results, source, value_of
from .._ops import name_of
from .conditions import assert_in
from .modes import weights_to_store
from .signature import Inputs, Weight, check_plain, dense, digest
from .tracing import TracedModel, trace, traced_sizes

if TYPE_CHECKING:
    from .._native import Binding, Variant

# Only a name for graphs: it has no kernel in PyTorch.
torch.library.define(
    "weft::attention",
    "(Tensor query, Tensor key, Tensor value, float dropout_p, bool is_causal, Tensor? attn_mask, float? scale, "
    "int? queries, int? keys) -> Tensor",
)


def export(
    model: torch.nn.Module,
    example_inputs: Any,
    path: str | os.PathLike[str],
    dynamic_axes: Mapping[str, Mapping[int, str]] | None,
    training: bool,
) -> None:
    model = uncompiled(model)
    if not isinstance(model, torch.nn.Module) or any(isinstance(m, torch.jit.ScriptModule) for m in model.modules()):
        raise TypeError(f"got a {type(model).__name__} to export, expected a torch.nn.Module without TorchScript")
    file = os.fsencode(path)
    if b"\0" in file:
        raise ValueError(f"got the path {path!r}, expected one without a null character")
    inputs = Inputs(model, example_inputs, dynamic_axes)
    if inputs.state and training:
        raise ValueError(
            f"got {next(iter(inputs.objects))!r} as state to keep between calls, expected training=False with it"
        )
    weights = weights_to_store(model, inputs.state, training)

    modes = [_traces(model, inputs, weights, False), _traces(model, inputs, weights, True) if training else []]
    constants = _Constants({name for weight in weights for name in weight.names})
    for found in itertools.chain(*modes):
        if inputs.state:
            _skip_hidden_keys(found)
        _check_factorisations(found)
        _prune(found)
        constants.gather(found)
    inference, trained = ([_variant(found, constants) for found in traces] for traces in modes)
    _native.save_model(
        file,
        list(inputs.axes),
        [(name, DTYPES[tensor.dtype], inputs.sizes[name]) for name, tensor in inputs.examples.items()],
        [(weight.names, weight.role, dense(weight.tensor)) for weight in (*weights, *constants.weights)],
        inference,
        trained,
    )


def _traces(model: torch.nn.Module, inputs: Inputs, weights: list[Weight], training: bool) -> list[TracedModel]:
    """One trace for sizes in general, and one for each set of axes at size 1 that those before it do not cover."""
    try:
        traces = [trace(model, inputs, weights, (), training)]
    except Exception as error:
        is_for_training = training or any(weight.role == _native.Role.PARAMETER for weight in weights)
        advice = "\ntraining=False exports for inference alone." if is_for_training else ""
        advice += "\ndynamic_axes={} fixes all sizes." if inputs.axes else ""
        kind = NotImplementedError if isinstance(error, NotImplementedError) else RuntimeError
        where = f"for {'training' if training else 'inference'} at the sizes {traced_sizes(inputs, ())}"
        raise kind(f"cannot trace the model {where}: {error}{advice}") from error
    if fixed := traces[0].conditions.fixed:
        raise ValueError(
            f"the model fixes the size of the axis {fixed[0]!r}, expected it to take any. "
            "Name only the axes that may vary in dynamic_axes, or pass dynamic_axes={} for none."
        )
    for count in range(1, len(inputs.axes) + 1):
        for ones in itertools.combinations(inputs.axes, count):
            sizes = traced_sizes(inputs, ones)
            if any(found.conditions.hold_for(sizes) for found in traces):
                continue
            try:
                traces.append(trace(model, inputs, weights, ones, training))
            except Exception:
                # The model need not take size 1, as a batch norm in training does not. The conditions then refuse it.
                if sizes == inputs.axes and not training:
                    raise
    return traces


def _skip_hidden_keys(found: TracedModel) -> None:
    """Most of a cache is room that the mask hides, which Weft's own attention does not read."""
    graph = found.module.graph
    for node in graph.find_nodes(op="call_function", target=aten._scaled_dot_product_flash_attention_for_cpu.default):
        for result in [user for user in node.users if user.args[1] == 0]:
            with graph.inserting_before(result):
                live = graph.call_function(torch.ops.weft.attention.default, (*arguments(node).values(), None, None))
            result.replace_all_uses_with(live, propagate_meta=True)


def _check_factorisations(found: TracedModel) -> None:
    """PyTorch looks at a factorisation's `info` in an op that gives nothing, which would be pruned."""
    for check in found.module.graph.find_nodes(op="call_function", target=aten._linalg_check_errors.default):
        if source(check).target is operator.getitem and "check_errors" in arguments(source(source(check))):
            source(source(check)).update_kwarg("check_errors", True)


def _prune(found: TracedModel) -> None:
    """Drops what no output needs, assertions included. A write that is left over is to be refused, so it stays."""
    graph = found.module.graph
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users and not is_mutation(node):
            graph.erase_node(node)


class _Constants:
    """The tensors that are neither parameters nor buffers. Each is stored once, whichever traces read it."""

    def __init__(self, taken: set[str]) -> None:
        self.weights: list[Weight] = []
        self.readers: dict[tuple[int, int], Node] = {}  # by the id of a trace, and the place in `weights`
        self._places: dict[Any, int] = {}
        self._names = (name for index in itertools.count() if (name := f"weft.constant.{index}") not in taken)

    def gather(self, found: TracedModel) -> None:
        for node in found.module.graph.find_nodes(op="get_attr"):
            tensor = operator.attrgetter(node.target)(found.module)
            if not isinstance(tensor, torch.Tensor):
                raise NotImplementedError(f"cannot export {next(iter(node.users)).target}: Weft has no such op")
            check_plain("a constant of the model", tensor)
            node.meta["val"] = tensor
            key = (tensor.dtype, tensor.shape, tensor.stride(), digest(tensor))
            place = self._places.setdefault(key, len(self.weights))
            if place == len(self.weights):
                self.weights.append(Weight([next(self._names)], _native.Role.CONSTANT, tensor))
            node.replace_all_uses_with(self.readers.setdefault((id(found), place), node))


def _variant(found: TracedModel, constants: _Constants) -> "Variant":
    graph = found.module.graph
    nodes = [node for node in graph.nodes if node.op == "call_function" and not is_absent(node)]
    if obstacles := {f"{node.target}: {reason}" for node in nodes if (reason := _obstacle(node))}:
        raise NotImplementedError("cannot export " + "; ".join(sorted(obstacles)))

    sources: list[tuple[Node | None, torch.Tensor]] = [(node, value_of(node)) for node in placeholders(graph)]
    sources += [
        (constants.readers.get((id(found), place)), item.tensor) for place, item in enumerate(constants.weights)
    ]
    types: list[Binding] = [(DTYPES[tensor.dtype], hints(tensor.shape)) for _, tensor in sources]

    def imported(item: Any) -> Importer:
        importer = Importer(set(nodes), lambda _: False, item)
        for node, _ in sources:
            importer.graph.add_input(_native.InputKind.TENSOR) if node is None else importer.ref(node)
        for node in nodes:
            importer.ref(node)
        for node in results(graph):
            importer.graph.add_output(importer.ref(node))
        return importer

    importer = imported(lambda built, count: built.add_node("weft.item", [count]))
    has_counts = any(needs_count(node) or node.target is ITEM for node in nodes)
    # Where a size has to be guessed, only a lack of Weft's is a failure.
    failure = (imported(lambda *_: 2) if has_counts else importer).graph.probe(types)
    if failure and (failure.unsupported or not has_counts):
        raise (NotImplementedError if failure.unsupported else RuntimeError)(f"cannot export {failure.message}")
    _assert_assumptions(found, importer, [*placeholders(graph), *nodes])
    return found.conditions.graphs(), importer.graph, found.outputs, found.updates


def _assert_assumptions(found: TracedModel, importer: Importer, nodes: list[Node]) -> None:
    wanted = {symbol for fact in found.conditions.about_data for symbol in fact.free_symbols}
    symbols: dict[Any, Any] = {}
    for node in nodes if wanted else ():
        for axis, size in enumerate(value_of(node).shape if is_tensor(node) else [value_of(node)]):
            if isinstance(size, torch.SymInt) and size.node.expr in wanted - symbols.keys():
                ref = importer.ref(node)
                symbols[size.node.expr] = (
                    importer.graph.add_node("sym_size.int", [ref, axis]) if is_tensor(node) else ref
                )
    for fact in found.conditions.about_data:
        if fact.free_symbols <= symbols.keys():  # else no output depends on it
            assert_in(importer.graph, fact, symbols)


def _obstacle(node: Node) -> str | None:
    if is_mutation(node):
        return "it writes to a tensor that is neither a parameter nor a buffer"
    if needs_count(node) or (node.target is ITEM and isinstance(value_of(node), torch.SymInt)):
        assert isinstance(node.target, OpOverload)
        return operand_obstacle(node, name_of(node.target))
    return None if node.target is operator.getitem else obstacle(node)
