"""All that Weft takes from PyTorch's private names. The linter keeps them out of the rest of the package.

tests/python/compile/test_compat.py has a test for each, so that a PyTorch which changes one fails there, and not by
freezing or saving the wrong tensor. Dynamo, AOTAutograd and export are imported where they are used, since that takes
seconds and the device needs none of them.
"""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad, profiler
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "FunctionalTensor",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "suggest_memory_format",
    "tree_leaves",
    "tree_map_only",
]

# Tensors, ops and modules

has_storage = torch._C._has_storage
sym_sqrt = torch._sym_sqrt  # type: ignore[attr-defined]
# For the bindings, which use them on each call.
fp32_precision = torch._C._get_fp32_precision_getter
is_zero_tensor = torch.Tensor._is_zerotensor
VERSION_ATTRIBUTE = "_version"


def memory_of(tensor: torch.Tensor) -> int:
    """The same number for all that share one storage."""
    return int(tensor.untyped_storage()._cdata) if has_storage(tensor) else id(tensor)


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def version_of(tensor: torch.Tensor) -> int:
    """How often it has been written to. Inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def formal_arguments(op: OpOverload) -> list[Any]:
    return op._schema.arguments


def is_mutable(op: OpOverload) -> bool:
    return op._schema.is_mutable


def call_kernel(op: OpOverload, key: str, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's C++ kernel for one dispatch key."""
    return op._op_dk(getattr(torch.DispatchKey, key), *args, **kwargs)


def wrap_traced_kernels(op: OpOverload, wrap: Callable[[str, Any], Any]) -> None:
    """Those that take an op apart in Python while it is traced. `wrap` also gets the name of the dispatch key."""
    for key, kernel in list(op.py_kernels.items()):
        if key.name in ("Autograd", "CompositeImplicitAutograd"):
            op.py_kernels[key] = wrap(key.name, kernel)
    op._dispatch_cache.clear()


def uncompiled(model: Any) -> Any:
    """The module under torch.compile's wrapper, or else the model itself."""
    return getattr(model, "_orig_mod", model)


def weight_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    return [module._parameters, module._buffers]


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(any(module._get_backward_hooks()) or module._get_backward_pre_hooks())


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


# Modes, autograd and the profiler

without_dispatch_modes = _disable_current_modes
without_torch_function = torch._C.DisableTorchFunction
without_autocast = torch._C._DisableAutocast
running_autograd_node = torch._C._current_autograd_node
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


def is_in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(_FAKE_MODE) is not None


def is_in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def is_transformed(*tensors: torch.Tensor) -> bool:
    """Whether forward-mode differentiation or a function transform is at work, on these or on any."""
    is_batched = any(map(torch._C._functorch.is_legacy_batchedtensor, tensors))
    return is_batched or is_in_dual_level() or torch._C._are_functorch_transforms_active()


def vmap_level(tensor: torch.Tensor) -> "VmapLevel | None":
    """The innermost vmap that it is batched by. `is_grads_batched` uses an older one than torch.vmap."""
    functorch = torch._C._functorch
    if functorch.is_batchedtensor(tensor):
        return VmapLevel(functorch.maybe_get_level(tensor), False)
    if not functorch.is_legacy_batchedtensor(tensor):
        return None
    with legacy_vmap() as inner:
        return VmapLevel(inner.number - 1, True)


@dataclasses.dataclass(frozen=True, order=True)
class VmapLevel:
    number: int
    is_legacy: bool

    def unbatched(self, tensor: torch.Tensor) -> torch.Tensor:
        """With the batch on its first axis."""
        remove = torch._remove_batch_dim if self.is_legacy else torch._C._functorch._remove_batch_dim
        return remove(tensor, self.number, 0, 0)

    def batched(self, tensor: torch.Tensor) -> torch.Tensor:
        add = torch._add_batch_dim if self.is_legacy else torch._C._functorch._add_batch_dim
        return add(tensor, 0, self.number)


@contextlib.contextmanager
def legacy_vmap() -> Iterator[VmapLevel]:
    try:
        yield VmapLevel(torch._C._vmapmode_increment_nesting(), True)
    finally:
        torch._C._vmapmode_decrement_nesting()


def without_transforms() -> Any:
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack()


def will_use_gradient(node: Any) -> bool:
    """Whether the running backward pass goes on to this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it is a leaf that autograd.grad was asked about
        return True


keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def profiler_range(name: str, details: dict[str, str]) -> Any:
    return torch._C._profiler._RecordFunctionFast(name, (), details)


# Dynamo


def is_being_compiled() -> bool:
    return TracingContext.try_get() is not None


def is_buffer(placeholder: Node) -> bool:
    """Whether an input of Dynamo's graph is a module's buffer."""
    origin = getattr(placeholder, "_dynamo_source", None)
    return getattr(getattr(origin, "base", None), "member", None) == "_buffers"


def guard_storage_offset(placeholder: Node) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import TensorProperty, TensorPropertySource

    if (origin := getattr(placeholder, "_dynamo_source", None)) is not None:
        install_guard(TensorPropertySource(origin, TensorProperty.STORAGE_OFFSET).make_guard(GuardBuilder.EQUALS_MATCH))


def compile_with_flat_inputs(module: GraphModule, examples: Sequence[Any], compiler: Callable[..., Any]) -> Any:
    """For a graph that takes lists, as compiled autograd's do."""
    from torch._dynamo.utils import flatten_graph_inputs

    return flatten_graph_inputs(module, examples, compiler)


def uses_compiled_autograd() -> bool:
    import torch._dynamo

    return bool(torch._dynamo.config.compiled_autograd)


def before_compiled_autograd(function: Any, prepare: Callable[[Any], None]) -> None:
    """`prepare` gets the context of each call of an autograd function that compiled autograd is about to take in."""
    key = function._compiled_autograd_key

    def prepared_key(context: Any) -> Any:
        prepare(context)
        return key(context)

    function._compiled_autograd_key = staticmethod(prepared_key)


def graph_breaks(first: int = 0) -> list[Any]:
    """Dynamo's records, each with a `reason` and a `user_stack`."""
    from torch._dynamo.utils import graph_break_reasons

    return graph_break_reasons[first:]


def inductor_modes() -> list[str]:
    import torch._inductor

    return list(torch._inductor.list_mode_options())


def inductor_options() -> list[str]:
    import torch._inductor

    return torch._inductor.list_options()


def is_compiling_ahead() -> bool:
    """Whether the back end is called by `aot_compile`."""
    import torch._functorch.config

    return bool(torch._functorch.config.bundled_autograd_cache and torch._functorch.config.bypass_autograd_cache_key)


def serializable_callable() -> type:
    from torch._dynamo.aot_compile_types import SerializableCallable

    return SerializableCallable


def graph_to_bytes(module: GraphModule) -> bytes:
    """Without the nodes' notes."""
    from torch.fx._graph_pickler import GraphPickler, Options

    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, GraphModule) else ():
            node.meta = {}
    return GraphPickler.dumps(module, Options(ops_filter=None))


def graph_from_bytes(data: bytes) -> GraphModule:
    from torch.fx._graph_pickler import GraphPickler
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    module: Any = GraphPickler.loads(data, FakeTensorMode(shape_env=ShapeEnv()))
    module.recompile()
    return module  # type: ignore[no-any-return]


def without_recompile_limit() -> Any:
    import torch._dynamo

    return torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.accumulated_recompile_limit)


def never_compile(functions: Iterable[Any]) -> None:
    """Dynamo then leaves their frames alone, and those that they call."""
    from torch._C._dynamo import eval_frame

    skip = eval_frame._FrameAction.SKIP
    for function in functions:
        eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def never_inline(function: Any) -> None:
    function._torchdynamo_disable = True


# AOTAutograd


def through_aot_autograd(module: Any, examples: Sequence[Any], **callbacks: Any) -> Callable[..., Any]:
    import torch._functorch.config
    import torch._inductor.config
    from torch._dynamo.utils import counters
    from torch._functorch.aot_autograd import aot_module_simplified

    # By this DistributedDataParallel's graph splitter tells that a back end goes through AOTAutograd.
    counters["aot_autograd"]["total"] += 1
    with (
        # That cache's key knows nothing of Weft, its version or its options.
        torch._functorch.config.patch(force_autograd_cache=False),
        # Otherwise a draw that nothing reads is dropped, and all later ones shift.
        torch._inductor.config.patch(fallback_random=True),
    ):
        return aot_module_simplified(module, examples, keep_inference_input_mutations=True, **callbacks)


def boxed(function: Any) -> Any:
    """AOTAutograd then calls it, or its instances, with one list of arguments."""
    function._boxed_call = True
    return function


def default_partition(joint: GraphModule, examples: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
    from torch._functorch import partitioners

    return partitioners.default_partition(joint, examples, **settings)


def graph_module(root: GraphModule, graph: Graph) -> GraphModule:
    """Its Python code is made only if it is called."""
    from torch.fx._lazy_graph_module import _make_graph_module

    return _make_graph_module(root, graph)  # type: ignore[no-any-return]


@dataclasses.dataclass(frozen=True)
class InputOrigin:
    """What an input of AOTAutograd's graph stands for."""

    # Its place among the inputs of Dynamo's graph.
    index: int | None = None
    is_parameter: bool = False
    is_buffer: bool = False
    # It is one of the tensors inside a subclass, or the base of inputs that overlap.
    is_part: bool = False
    is_base: bool = False


def input_origin(descriptor: Any) -> InputOrigin:
    """From a placeholder's meta["desc"]."""
    from torch._functorch._aot_autograd import descriptors

    match descriptor:
        case descriptors.SubclassGetAttrAOTInput():
            return dataclasses.replace(input_origin(descriptor.base), is_part=True)
        case descriptors.ViewBaseAOTInput() | descriptors.SyntheticBaseAOTInput():
            return dataclasses.replace(input_origin(descriptor.base_of), is_base=True)
        case descriptors.PlainAOTInput():
            return InputOrigin(descriptor.idx)
    return InputOrigin(
        is_parameter=isinstance(descriptor, descriptors.ParamAOTInput),
        is_buffer=isinstance(descriptor, descriptors.BufferAOTInput),
    )


def output_origin(descriptor: Any) -> tuple[int, bool] | None:
    """Its place among the outputs of Dynamo's graph, and whether it is the base of that one, if it is either."""
    from torch._functorch._aot_autograd import descriptors

    match descriptor:
        case descriptors.PlainAOTOutput():
            return descriptor.idx, False
        case descriptors.IntermediateBaseAOTOutput(base_of=descriptors.PlainAOTOutput() as view):
            return view.idx, True
    return None


def written_afterwards(graph: Graph) -> list[Any]:
    """The descriptors of the inputs whose new values the graph returns, for AOTAutograd to write."""
    (output,) = graph.find_nodes(op="output")
    return [result.mutated_input for result in tree_leaves(output.meta.get("desc")) if hasattr(result, "mutated_input")]


def autograd_functions() -> set[Any]:
    """The classes that AOTAutograd has made, one for each graph with a backward pass."""
    return {function for function in torch.autograd.Function.__subclasses__() if hasattr(function, "compiled_fw")}


def _metadata() -> list[Any]:
    """The graph's metadata, from inside its forward compiler.

    With tensor subclasses the tracing context holds only that of the flattened graph, while tangents are checked
    against that of the user's, which is found in the calling frame.
    """
    from torch._functorch._aot_autograd import schemas

    found = [getattr(TracingContext.try_get(), "fw_metadata", None)]
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__package__") != schemas.__package__:
        frame = frame.f_back
    found.append(frame.f_locals.get("fw_metadata") if frame else None)
    return [metadata for metadata in found if metadata is not None]


def keep_saved_tensors() -> None:
    """The engine never writes over a saved tensor, so `retain_graph` need not be refused on that account."""
    for metadata in _metadata():
        if donated := getattr(metadata, "bw_donated_idxs", None):
            donated.clear()


class _Anything:
    def __eq__(self, other: object) -> bool:
        return True

    __hash__ = None  # type: ignore[assignment]


def accept_any_tangent_strides() -> bool:
    """Stops AOTAutograd from copying tangents into the layout it guessed. False if this PyTorch gives no way to."""
    from torch._functorch._aot_autograd import schemas

    lists: list[Any] = [getattr(metadata, "subclass_tangent_meta", None) for metadata in _metadata()]
    if not lists or None in lists or not hasattr(schemas, "MemoryFormatMeta"):
        return False
    anything: Any = _Anything()
    pending = [tangent for tangents in lists for tangent in tangents]
    while pending:
        tangent = pending.pop()
        pending += getattr(tangent, "attrs", {}).values()
        if hasattr(tangent, "memory_format"):
            tangent.memory_format = schemas.MemoryFormatMeta(size=anything, stride=anything)
    return True


# optimize

wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass
# What Module.compile sets. It is left out of a module's pickles and copies.
CALL_ATTRIBUTE = "_compiled_call_impl"
function_mode_count = torch._C._len_torch_function_stack
# None unless a function that torch.compile made is running.
dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def call_with_hooks(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """What calling the module does if it has no CALL_ATTRIBUTE."""
    return module._call_impl(*args, **kwargs)


def python_dispatcher() -> Any:
    """Under it, the composite ops take symbolic sizes."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def is_intercepted() -> bool:
    """Whether a dispatch mode, a transform or a tracer expects to see each op."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or forward_ad._current_level >= 0
    )


def tracing_all_modules() -> Any:
    """Under it Dynamo takes recurrent layers, and a graph is not used once a module has got a hook."""
    import torch._dynamo

    return torch._dynamo.config.patch(skip_nnmodule_hook_guards=False, allow_rnn=True)


def never_compile_alone(function: Any) -> None:
    """Dynamo then starts no graph in its frame, but still does in those that it calls."""
    from torch._C._dynamo import eval_frame

    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


# Export


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """As in torch.export. PyTorch's own choices of kernel and layout do not become conditions on the sizes."""
    import torch.fx.experimental._config
    from torch._export.utils import _compiling_state_context
    from torch.export._trace import _ignore_backend_decomps

    oblivious = torch.fx.experimental._config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    with _compiling_state_context(), _ignore_backend_decomps(), oblivious:
        yield


@contextlib.contextmanager
def functionalising() -> Iterator[None]:
    """A write to what `functional` gives then becomes a new value, which `current_value` reads."""
    with python_dispatcher(), FunctionalTensorMode():
        yield


def functional(tensor: torch.Tensor) -> Any:
    from torch._functorch._aot_autograd.functional_utils import to_fun

    return to_fun(tensor)


def current_value(tensor: torch.Tensor | None) -> Any:
    from torch._functorch._aot_autograd.functional_utils import from_fun

    return from_fun(tensor)


def size_symbol(environment: Any, name: str, size: int, may_be_one: bool = True) -> Any:
    """For a size that may take any value, or any from 2 on."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source = ConstantSource(name)
    return environment.create_symbol(size, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=may_be_one)


def size_conditions(environment: Any) -> list[Any]:
    """All that has been assumed of its symbols."""
    checks = [check for each in environment.deferred_runtime_asserts.values() for check in each]
    return [condition.expr for condition in (*environment.guards, *checks)]


@functools.cache
def size_functions() -> dict[type, str]:
    """The classes that PyTorch writes arithmetic on sizes with, and the engine's op for each."""
    import sympy  # type: ignore[import-untyped]
    from torch.utils._sympy import functions as own

    classes: dict[str, tuple[type, ...]] = {
        "add": (sympy.Add,),
        "mul": (sympy.Mul,),
        "pow": (sympy.Pow, own.PowByNatural, own.FloatPow),
        "floordiv": (own.FloorDiv, own.CleanDiv),
        "mod": (sympy.Mod, own.Mod, own.PythonMod),
        "truediv": (own.IntTrueDiv, own.FloatTrueDiv),
        "max": (sympy.Max, own.Max),
        "min": (sympy.Min, own.Min),
        "float": (own.ToFloat,),
        "int": (own.TruncToInt,),
        "floor": (sympy.floor, own.FloorToInt),
        "ceil": (sympy.ceiling, own.CeilToInt),
        "sqrt": (own.OpaqueUnaryFn_sqrt,),
        **{name.lower(): (getattr(sympy, name),) for name in ("Eq", "Ne", "Lt", "Le", "Gt", "Ge", "And", "Or", "Not")},
    }
    return {kind: f"sym.{op}" for op, kinds in classes.items() for kind in kinds}


# The device

outside_device_name = torch._C._get_privateuse1_backend_name
register_device_module = torch._register_device_module


def tracing_tables() -> tuple[dict[Any, Any], dict[Any, Any]]:
    """By op: what fake tensors run in its place, and the decompositions that they fall back on."""
    from torch._decomp import decomposition_table
    from torch._subclasses.fake_impls import op_implementations_dict

    return op_implementations_dict, decomposition_table


def has_meta_kernel(op: OpOverload) -> bool:
    """Tracing runs an op that has none on real tensors."""
    keys = ("Meta", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return op in tracing_tables()[1] or any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), k) for k in keys)


def data_parallel_device_type() -> str | None:
    return torch._utils._get_available_device_type()  # type: ignore[no-any-return]


def wrap_data_parallel_copy(name: str, wrap: Callable[[Any], Any]) -> None:
    """`name` is scatter, gather or broadcast_coalesced. `wrap` gets PyTorch's, or None where it has no CUDA."""
    setattr(torch._C, f"_{name}", wrap(getattr(torch._C, f"_{name}", None)))


def collectives() -> list[str]:
    """The c10d ops that look for a back end made for the outside device."""
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    own = [name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, "PrivateUse1")]
    return [name.removeprefix("c10d::") for name in own]


def work_of(future: "torch.futures.Future[Any]") -> Any:
    from torch._C._distributed_c10d import _create_work_from_future

    return _create_work_from_future(future).boxed()


def wrap_backend_lookup(wrap: Callable[[Any], Any]) -> None:
    """That of a process group, which takes the group and a device."""
    group: Any = torch.distributed.ProcessGroup
    group._get_backend = wrap(group._get_backend)
