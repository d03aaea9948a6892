"""A backward pass under vmap, as `is_grads_batched` and vectorised Jacobians run it. It is traced again, batched."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from .._compat import FakeTensorMode, VmapLevel, legacy_vmap, vmap_level, without_autocast, without_transforms
from .._nodes import aten, results
from .lowering import AS_EAGER, lower
from .program import Program

_MOST_PROGRAMS = 8


def is_batched(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and vmap_level(value) is not None


def allow_vmap(function: Any) -> None:
    """AOTAutograd's function refuses torch.vmap, but takes the older vmap of `is_grads_batched`."""
    inner_backward = function.backward

    def backward(context: Any, *tangents: Any) -> Any:
        is_boxed = isinstance(tangents[0], list)
        levels = [
            vmap_level(x) if isinstance(x, torch.Tensor) else None for x in (tangents[0] if is_boxed else tangents)
        ]
        level = max(filter(None, levels), default=None)
        if level is None or level.is_legacy:
            return inner_backward(context, *tangents)
        pairs = zip(tangents[0] if is_boxed else tangents, levels, strict=True)
        plain = [level.unbatched(x) if each == level else x for x, each in pairs]
        if any(map(is_batched, plain)):
            raise NotImplementedError("a compiled backward pass: got nested torch.vmap, expected one")
        with without_transforms(), legacy_vmap() as older:
            given = [older.batched(x) if each else x for x, each in zip(plain, levels, strict=True)]
            found = inner_backward(context, given) if is_boxed else inner_backward(context, *given)
            gradients = [x if x is None else older.unbatched(x) for x in found]
        return tuple(x if x is None else level.batched(x) for x in gradients)

    function.backward = staticmethod(backward)


class BatchedBackward:
    def __init__(self, module: GraphModule) -> None:
        self._module = module
        self._program = functools.lru_cache(_MOST_PROGRAMS)(self._compile)

    def __call__(self, args: list[Any]) -> list[Any]:
        # From the innermost vmap out: each one, and which arguments it batches.
        levels: list[tuple[VmapLevel, tuple[bool, ...]]] = []
        while any(found := [vmap_level(arg) if isinstance(arg, torch.Tensor) else None for arg in args]):
            level = max(filter(None, found))
            levels.append((level, tuple(each == level for each in found)))
            args[:] = [level.unbatched(arg) if each == level else arg for arg, each in zip(args, found, strict=True)]
        with without_transforms():
            types = tuple((x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else x for x in args)
            program = self._program(types, tuple(batched for _, batched in levels))
            gradients = program([arg for arg in args if isinstance(arg, torch.Tensor)])
        for level, _ in reversed(levels):
            gradients = list(map(level.batched, gradients))
        given = iter(gradients)
        return [None if result is None else next(given) for result in results(self._module.graph)]

    def _compile(self, types: Sequence[Any], levels: Sequence[Sequence[bool]]) -> Program:
        def gradients(*tensors: torch.Tensor) -> Any:
            given = iter(tensors)
            args = [next(given) if isinstance(each, tuple) else each for each in types]
            return [result for result in _AnyStrides(self._module).run(*args) if result is not None]

        function = gradients
        for batched in levels:
            axes = tuple(
                0 if flag else None for flag, each in zip(batched, types, strict=True) if isinstance(each, tuple)
            )
            function = torch.vmap(function, axes)
        with FakeTensorMode(allow_non_fake_inputs=True), without_autocast(), torch.no_grad():
            tensors = [each for each in types if isinstance(each, tuple)]
            fakes = [torch.empty(sizes, dtype=dtype, device=device) for sizes, dtype, device in tensors]
            traced = make_fx(torch.func.functionalize(lambda *given: function(*given)))(*fakes)
        return lower(traced, [AS_EAGER] * len(results(traced.graph)), is_backward=True)


class _AnyStrides(torch.fx.Interpreter):
    """A batched tensor's strides may not allow a view that was traced."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        is_reshape = target in (aten.view.default, aten._unsafe_view.default)
        return super().call_function(aten.reshape.default if is_reshape else target, args, kwargs)
