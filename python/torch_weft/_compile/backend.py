"""The entry point behind `torch.compile(backend="weft")`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .. import _native
from .._compat import (
    accept_any_tangent_strides,
    autograd_functions,
    boxed,
    compile_with_flat_inputs,
    graph_module,
    inductor_modes,
    inductor_options,
    input_origin,
    is_buffer,
    is_compiling_ahead,
    is_in_dual_level,
    keep_saved_tensors,
    through_aot_autograd,
    uses_compiled_autograd,
    without_autocast,
)
from .._nodes import hints, is_tangent, is_tensor, placeholders, results, value_of
from . import cuda, foreach
from .batched import BatchedBackward, allow_vmap, is_batched
from .dropout_attention import tile_dropout_attention
from .eager import has_tangent, run_eagerly, with_eager_cases
from .guards import guard_storage_offsets
from .head_loss import block_head_losses
from .lowering import AS_EAGER, Want, lower
from .mending import mend
from .overlaps import InputOverlaps, untraceable_write, written_inputs
from .partition import partition, partition_in_pytorch
from .second_order import Recipe, allow_second_derivatives, autocast_now
from .strides import axis_order
from .unused_outputs import spare_zero_tangents
from .whole_ops import keeping_ops_whole


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. `name` is only a label of torch.compile's."""
    if mode is not None and mode not in inductor_modes():
        raise ValueError(f"got mode={mode!r}, expected one of {inductor_modes()}, which all mean the same to Weft")
    freeze = _read_freeze(options or {})
    if is_compiling_ahead() and isinstance(module, GraphModule):
        from .saving import SaveableGraph

        return SaveableGraph.of(module, freeze)
    _native.are_fallbacks_errors()  # so that a misspelt setting is named now
    if isinstance(module, GraphModule):  # not the wrapper around one that comes back from below
        guard_storage_offsets(module)
    if any(isinstance(example, (list, tuple, dict)) for example in example_inputs):
        return compile_with_flat_inputs(module, example_inputs, lambda *flat: compile_graph(*flat, options=options))

    if not isinstance(module, GraphModule):
        return _through_aot_autograd(module, example_inputs, _Compiler(module, example_inputs, freeze))
    if fallback := untraceable_write(module):
        return functools.partial(run_eagerly, module, fallback)
    mend(module)
    # The ops that the next two put in have no second derivatives.
    as_given = graph_module(module, _copy_of(module.graph))
    tile_dropout_attention(module)
    block_head_losses(module)
    compiler = _Compiler(module, example_inputs, freeze, as_given)
    compiled = _through_aot_autograd(module, example_inputs, compiler)
    overlaps = InputOverlaps(module, example_inputs, compiler.written) if compiler.written else None
    return with_eager_cases(compiled, module, example_inputs, overlaps)


def _through_aot_autograd(module: Any, example_inputs: Sequence[Any], compiler: "_Compiler") -> Callable[..., Any]:
    earlier = autograd_functions()
    with keeping_ops_whole():
        compiled = through_aot_autograd(
            module,
            example_inputs,
            fw_compiler=compiler.forward,
            bw_compiler=torch.compiler.disable(compiler.backward),
            inference_compiler=compiler.inference,
            partition_fn=compiler.partition,
            decompositions=foreach.decompositions(),
        )
    for function in autograd_functions() - earlier:
        allow_vmap(function)
        allow_second_derivatives(function, compiler.recipe, _compile_gradients)
        spare_zero_tangents(function)
    return compiled


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _compile_gradients(module: torch.nn.Module, args: Sequence[Any]) -> Callable[..., Any]:
    # Tracing must not follow their history, nor find two of them to be one.
    examples = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x for x in args]
    with without_autocast():
        return _through_aot_autograd(module, examples, _Compiler(module, examples, False, module))


def _copy_of(graph: Graph) -> Graph:
    twin = Graph()
    twin.output(twin.graph_copy(graph, {}))
    return twin


def _read_freeze(options: Mapping[str, Any]) -> bool:
    """Inductor's options tune code that Weft does not generate, so all but `freezing` are passed over."""
    if unknown := sorted(set(options) - {"freeze"}, key=str):
        known = set(inductor_options())
        if unknown := [name for name in unknown if str(name).replace("-", "_") not in known]:
            raise ValueError(f"got the unknown option {unknown[0]!r}, expected 'freeze' or one of Inductor's")
    freeze = options.get("freeze", options.get("freezing", False))
    if not isinstance(freeze, bool):
        raise ValueError(f"got {freeze!r} for the option 'freeze', expected True or False")
    return freeze


class _Compiler:
    """What AOTAutograd calls back for one of Dynamo's graphs."""

    def __init__(
        self, module: Any, example_inputs: Sequence[Any], freeze: bool, differentiable: torch.nn.Module | None = None
    ) -> None:
        """`differentiable` does what the module does, in ops that have second derivatives."""
        self.recipe: Recipe | None = None
        self._differentiable = differentiable
        self._autocast = autocast_now()
        self.written: dict[int, bool] = {}
        self._freeze = freeze
        self._ending = getattr(module, "compile_subgraph_reason", None)
        self._weights = {index for index, item in enumerate(example_inputs) if isinstance(item, torch.nn.Parameter)}
        # A graph that took lists, as compiled autograd's do, comes in a wrapper that has other inputs.
        inputs = placeholders(module.graph) if isinstance(module, GraphModule) else []
        self._weights |= {index for index, node in enumerate(inputs) if is_buffer(node)}
        # Compiled autograd traces the backward graph again, with PyTorch's ops and the guessed strides.
        self._is_retraced = uses_compiled_autograd()
        self._visible_outputs = 0
        self._primal_layouts: list[tuple[list[int], tuple[int, ...]] | None] = []
        self._copies_tangents = False

    def _is_weight(self, node: Node) -> bool:
        origin = input_origin(node.meta.get("desc"))
        is_held = origin.is_parameter or origin.is_buffer or origin.index in self._weights
        return node.op == "get_attr" or (is_held and not origin.is_base)

    def inference(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Any:
        self.written |= written_inputs(gm.graph)
        cuda.unify_attention(gm.graph)
        frozen = list(filter(self._is_weight, gm.graph.nodes)) if self._freeze else []
        return lower(gm, [AS_EAGER] * len(results(gm.graph)), frozen, ending=self._ending)

    def partition(
        self, joint: GraphModule, examples: Any, *, num_fwd_outputs: int, **settings: Any
    ) -> tuple[GraphModule, GraphModule]:
        self._visible_outputs = num_fwd_outputs
        self.written |= written_inputs(joint.graph)
        halves = None
        # The graph of a higher-order op has no descriptors, and is run by PyTorch.
        if not self._is_retraced and all("desc" in node.meta for node in placeholders(joint.graph)):
            if self._differentiable is not None:
                self.recipe = Recipe.of(self._differentiable, joint, num_fwd_outputs, set(self.written), self._autocast)
            cuda.unify_attention(joint.graph)
            halves = partition(joint, num_fwd_outputs)
        return halves or partition_in_pytorch(joint, examples, num_fwd_outputs=num_fwd_outputs, **settings)

    def forward(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Any:
        keep_saved_tensors()
        self._copies_tangents = self._is_retraced or not accept_any_tangent_strides()
        self._primal_layouts = [
            (hints(value_of(node).shape), tuple(axis_order(value_of(node))))
            if is_tensor(node) and value_of(node).layout == torch.strided
            else None
            for node in placeholders(gm.graph)
        ]
        saved = len(results(gm.graph)) - self._visible_outputs
        return lower(gm, [AS_EAGER] * self._visible_outputs + [Want()] * saved, ending=self._ending)

    def backward(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Any:
        wants = [self._gradient_want(index, gradient) for index, gradient in enumerate(results(gm.graph))]
        program = lower(gm, wants, is_backward=True)
        # Whether AOTAutograd did copy a tangent cannot be seen from here, so each one that it may have is counted.
        copies = sum(map(is_tangent, placeholders(gm.graph))) if self._copies_tangents else 0
        batched = BatchedBackward(gm)
        tangents = [index for index, node in enumerate(placeholders(gm.graph)) if is_tangent(node)]

        def run(args: list[Any]) -> list[Any]:
            if is_in_dual_level() and any(map(has_tangent, args)):
                raise NotImplementedError(
                    "Weft's backward pass got a dual tensor, expected a plain one; forward-mode differentiation "
                    "of a gradient needs dual inputs to the forward pass too"
                )
            _native.count_layout_copies(copies)
            return batched(args) if any(is_batched(args[index]) for index in tangents) else program(args)

        return boxed(torch.compiler.disable(run))

    def _gradient_want(self, index: int, gradient: Any) -> Want:
        """Autograd adopts a gradient without a copy only if it is laid out as its tensor is."""
        if not isinstance(gradient, Node) or not is_tensor(gradient):
            return Want()
        sizes = hints(value_of(gradient).shape)
        primal = self._primal_layouts[index] if index < len(self._primal_layouts) else None
        return Want(primal[1] if primal and primal[0] == sizes else tuple(range(len(sizes))))
