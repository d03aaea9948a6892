"""Second derivatives through a compiled graph, as gradient penalties take them.

What AOTAutograd saves has no history. So a backward pass with `create_graph` runs another compiled graph instead: the
gradients as a function of the first one's inputs and tangents. That one is differentiated in the same way.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._compat import input_origin, is_transformed, keeps_graph, output_origin, version_of, view_base, will_use_gradient
from .._native import Trait
from .._nodes import arguments, devices_of, is_random, is_tangent, is_token, placeholders, results, value_of
from .._ops import has_trait
from .program import announce

# Each is traced for its own sizes, which takes as long as many calls.
MOST_GRAPHS = 8
_EAGER = "a second derivative"
Compile = Callable[[torch.nn.Module, Sequence[Any]], Callable[..., Any]]


@dataclasses.dataclass
class Recipe:
    """How to run again what one of AOTAutograd's functions does."""

    module: torch.nn.Module
    # For each of the function's outputs, the module's output that it is, and whether it is that one's base.
    # Only those that have a tangent are there.
    outputs: dict[int, tuple[int, bool]]
    # The inputs that it writes to, and those of them whose old values its gradients depend on.
    written: set[int]
    needed_as_they_were: set[int]
    random_devices: list[torch.device]
    autocast: dict[str, torch.dtype]

    @staticmethod
    def of(
        module: torch.nn.Module,
        joint: GraphModule,
        output_count: int,
        written: set[int],
        autocast: dict[str, torch.dtype],
    ) -> "Recipe | None":
        """None if its inputs are not simply the module's, or if it has a part with a backward pass of its own."""
        primals = [node for node in placeholders(joint.graph) if str(node.target).startswith("primals")]
        origins = [input_origin(node.meta.get("desc")) for node in primals]
        has_parts = any(isinstance(part, GraphModule) for part in module.children())
        if has_parts or any(each.index != i or each.is_part or each.is_base for i, each in enumerate(origins)):
            return None
        descriptors = joint.graph.output_node().meta.get("desc", [])
        tangents = [node.meta["desc"] for node in placeholders(joint.graph) if is_tangent(node) and not is_token(node)]
        # An effect's token is no output of the function.
        listed = [each for each in descriptors[:output_count] if "Token" not in type(each).__name__]
        places = [listed.index(tangent.output) for tangent in tangents]
        outputs = {place: origin for place in places if (origin := output_origin(listed[place])) is not None}
        if len(outputs) != len(places) or any(getattr(value_of(primals[i]), "requires_grad", False) for i in written):
            return None
        behind = _behind(results(joint.graph)[output_count:])
        devices = {device for node in joint.graph.nodes if is_random(node) for device in devices_of(node)}
        return Recipe(
            module,
            outputs,
            written,
            {index for index in written if primals[index] in behind},
            sorted(devices, key=str),
            autocast,
        )


def autocast_now() -> dict[str, torch.dtype]:
    kinds = ("cpu", "cuda", "weft") if hasattr(torch, "weft") else ("cpu", "cuda")
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}


def _behind(values: Sequence[Any]) -> set[Node]:
    """All that they depend on. In training, a batch norm's results do not depend on its running statistics."""
    found: set[Node] = set()
    pending = [value for value in values if isinstance(value, Node)]
    while pending:
        if (node := pending.pop()) in found:
            continue
        found.add(node)
        is_norm = has_trait(node.target, Trait.GIVES_STATISTICS) or "batch_norm_backward" in str(node.target)
        named = arguments(node) if is_norm else {}
        unread = (
            (named.get("running_mean"), named.get("running_var")) if named.get("training", named.get("train")) else ()
        )
        pending += [operand for operand in node.all_input_nodes if operand not in unread]
    return found


def _generator_of(device: torch.device) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    if device.type == "cpu":
        return torch.get_rng_state, torch.set_rng_state
    module = torch.get_device_module(device)
    return lambda: module.get_rng_state(device), lambda state: module.set_rng_state(state, device)


@contextlib.contextmanager
def _drawing_again(devices: Sequence[torch.device], states: Sequence[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for (get_state, set_state), state in zip(map(_generator_of, devices), states, strict=True):
            stack.callback(set_state, get_state())
            set_state(state)
        yield


class _Gradients(torch.nn.Module):
    """(the inputs, the tangents of some outputs) -> the gradients of some inputs"""

    def __init__(self, recipe: Recipe, outputs: Sequence[int], wanted: Sequence[int]) -> None:
        super().__init__()
        self._recipe, self._outputs, self._wanted = recipe, outputs, wanted

    def forward(self, *args: Any) -> tuple[Any, ...]:
        recipe, count = self._recipe, len(args) - len(self._outputs)
        # Only attention by its definition has second derivatives.
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            # A view of its own gives each a partial derivative, even if one was made from another.
            inputs = [x.view_as(x) if index in self._wanted else x for index, x in enumerate(args[:count])]
            with contextlib.ExitStack() as casts:
                for kind, dtype in recipe.autocast.items():
                    casts.enter_context(torch.autocast(kind, dtype))
                given = recipe.module(*(x.clone() if i in recipe.written else x for i, x in enumerate(inputs)))
            origins = [recipe.outputs[index] for index in self._outputs]
            outputs: list[Any] = [view_base(given[place]) if is_base else given[place] for place, is_base in origins]
            wanted = [inputs[index] for index in self._wanted]
            return torch.autograd.grad(outputs, wanted, args[count:], create_graph=True, allow_unused=True)


class _Keeper(torch.autograd.Function):
    """Saves tensors as any op does, so that hooks on saved tensors see them, and a later write is noticed."""

    @staticmethod
    def forward(context: Any, *tensors: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(*tensors)
        return torch.empty(0, dtype=torch.float32, device="cpu")


class _Refusal(torch.autograd.Function):
    """Gives the first `count` tensors again, as if they were made from all."""

    @staticmethod
    def forward(context: Any, count: int, *tensors: Any) -> tuple[torch.Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(context: Any, *tangents: torch.Tensor) -> Any:
        raise RuntimeError(
            "torch.compile with Weft does not support double backward through a graph that has a custom autograd "
            "function, a checkpoint, a tensor subclass or a write to a tensor that needs a gradient; expected that "
            "part of the model to run uncompiled"
        )


class _Anchor(torch.autograd.Function):
    """An empty tensor that is made from these, and keeps none of their memory."""

    @staticmethod
    def forward(context: Any, *tensors: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, dtype=torch.float32, device="cpu")


def allow_second_derivatives(function: Any, recipe: Recipe | None, compile_module: Compile) -> None:
    """`function` is the autograd function that AOTAutograd made for one graph."""
    if recipe is None:
        return _refuse_second_derivatives(function)
    inner_forward, inner_backward = function.forward, function.backward
    compiled: dict[Any, Callable[..., Any]] = {}

    def forward(context: Any, *args: Any) -> Any:
        inputs = [x.clone() if index in recipe.needed_as_they_were else x for index, x in enumerate(args)]
        computed = [index for index, x in enumerate(inputs) if isinstance(x, torch.Tensor) and not x.is_leaf]
        with torch.enable_grad():
            keeper = _Keeper.apply(*(inputs[index] for index in computed)) if computed else None
        held = [None if index in computed else x for index, x in enumerate(inputs)]
        states = [_generator_of(device)[0]() for device in recipe.random_devices]
        outputs = inner_forward(context, *args)
        versions = [version_of(x) if isinstance(x, torch.Tensor) else 0 for x in held]
        context.weft_call = held, versions, computed, keeper, states
        return outputs

    def backward(context: Any, *tangents: Any) -> Any:
        call = context.weft_call
        if not keeps_graph():
            context.weft_call = None
        if not torch.is_grad_enabled() or call is None:
            del call
            return inner_backward(context, *tangents)
        held, versions, computed, keeper, states = call
        for index, x in enumerate(held):
            if isinstance(x, torch.Tensor) and index not in recipe.written and version_of(x) != versions[index]:
                raise RuntimeError(
                    f"a tensor of sizes {list(x.shape)} that a second derivative needs has been modified by an inplace "
                    "operation, expected it as it was in the forward pass"
                )
        inputs = list(held)
        for index, x in zip(computed, keeper.grad_fn.saved_tensors if computed else (), strict=True):
            inputs[index] = x
        given = tangents[0] if isinstance(tangents[0], list) else tangents
        outputs = tuple(index for index in recipe.outputs if given[index] is not None)
        places = [index for index, x in enumerate(inputs) if isinstance(x, torch.Tensor)]
        edges = zip(places, context.next_functions, strict=True)
        wanted = tuple(index for index, (edge, _) in edges if will_use_gradient(edge))
        with _drawing_again(recipe.random_devices, states):
            found = gradients_for(outputs, wanted, [*inputs, *(given[index] for index in outputs)])
        return tuple(map(dict(zip(wanted, found, strict=True)).get, range(len(inputs))))

    def gradients_for(outputs: tuple[int, ...], wanted: tuple[int, ...], args: list[Any]) -> Any:
        module = _Gradients(recipe, outputs, wanted)
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        if is_transformed(*tensors):
            announce([(_EAGER, "it is taken under a function transform")])
            return module(*args)
        key = (
            outputs,
            wanted,
            *((x.shape, x.stride(), x.dtype, x.requires_grad) if isinstance(x, torch.Tensor) else x for x in args),
        )
        if key not in compiled and len(compiled) >= MOST_GRAPHS:
            announce([(_EAGER, f"it has been compiled for {MOST_GRAPHS} other sizes")])
            return module(*args)
        if key not in compiled:
            compiled[key] = compile_module(module, args)
        return compiled[key](*args)

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)


def _refuse_second_derivatives(function: Any) -> None:
    """AOTAutograd's own refusal is reached only through a saved tensor or a tangent that needs a gradient."""
    inner_forward, inner_backward = function.forward, function.backward

    def forward(context: Any, *args: Any) -> Any:
        # The backward pass finds the inputs that are leaves by itself, but has no tensor for the others.
        computed = [arg for arg in args if isinstance(arg, torch.Tensor) and not arg.is_leaf]
        context.weft_anchor = None
        if computed:
            with torch.enable_grad():
                context.weft_anchor = _Anchor.apply(*computed)
        return inner_forward(context, *args)

    def backward(context: Any, *tangents: Any) -> Any:
        gradients = inner_backward(context, *tangents)
        if not torch.is_grad_enabled():
            return gradients
        tensors = [gradient for gradient in gradients if isinstance(gradient, torch.Tensor)]
        leaves = [edge.variable for edge, _ in context.next_functions if hasattr(edge, "variable")]
        tied = iter(_Refusal.apply(len(tensors), *tensors, *leaves, context.weft_anchor) if tensors else ())
        return tuple(next(tied) if isinstance(gradient, torch.Tensor) else gradient for gradient in gradients)

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)
