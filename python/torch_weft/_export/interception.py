"""Sees each call that a traced model makes, for what a graph of ops would otherwise lose."""

import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._compat import has_backward_hooks, has_gradient_hooks, memory_of, tree_leaves, tree_map_only, version_of
from .._snapshot import Snapshot

_HOOKS = ("register_hook", "register_post_accumulate_grad_hook")
_DATA: Any = torch.Tensor.data
_REQUIRES_GRAD: Any = torch.Tensor.requires_grad


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def _tensors_in(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class StandIns(TorchFunctionMode):
    """Keeps the model's code off its real weights, however it reaches them, and shows `snapshot` the code that runs."""

    def __init__(self, by_id: Mapping[int, torch.Tensor], snapshot: Snapshot, caller: types.CodeType) -> None:
        super().__init__()
        self._by_id, self._snapshot, self._caller = by_id, snapshot, caller
        # By id, each result of `.data` and the tensor that it was taken from.
        self._data: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._snapshot.note_callers(sys._getframe(1), self._caller)
        kwargs = kwargs or {}
        if any(id(leaf) in self._by_id for leaf in tree_leaves((args, kwargs))):
            args, kwargs = tree_map_only(torch.Tensor, lambda item: self._by_id.get(id(item), item), (args, kwargs))
        if func == _DATA.__get__:
            alias = args[0].detach()
            self._data[id(alias)] = alias, args[0]
            return alias
        if func == _DATA.__set__:
            target, value = args
            # `x.data *= y` ends by assigning what it has written to.
            source = self._data.get(id(value), (value, value))[1]
            if source is not target or (value.shape, value.stride()) != (target.shape, target.stride()):
                raise NotImplementedError(
                    "the model assigns to a tensor's .data, which a file cannot hold; expected copy_(), or a new tensor"
                )
            return None
        return func(*args, **kwargs)


class Gradients(TorchFunctionMode):
    """A graph has no grad mode and no history beside its values: a gradient passes every op but detach.

    So what is computed under no_grad is detached, and what changes a tensor's value or history alone is refused.
    """

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._weights = set(map(id, weights))
        # The tensors that need a gradient, by their storage and their id.
        self._variables: dict[int, dict[int, torch.Tensor]] = {}
        # By id, those of them that were written to behind autograd's back, and by what.
        self._overwritten: dict[int, str] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        operands = _tensors_in((args, kwargs))
        before = [(tensor.requires_grad, version_of(tensor)) for tensor in operands]
        if name in _HOOKS and operands[0].requires_grad:
            raise NotImplementedError(f"the model calls {name}, and a file cannot hold a hook on a gradient")
        if _stops_gradient(func, name, args, kwargs) and operands[0].requires_grad:
            raise NotImplementedError(f"{name} stops a gradient in place, which a file cannot hold; expected detach()")
        self._note(operands)
        result = func(*args, **kwargs) if torch.is_grad_enabled() else _without_gradient(func, name, args, kwargs)

        for tensor, (required_grad, version) in zip(operands, before, strict=True):
            if version_of(tensor) == version:
                continue
            # Such as `embedding` with max_norm, which turns to no_grad inside.
            if required_grad and (not torch.is_grad_enabled() or id(tensor) in self._weights):
                raise NotImplementedError(f"under no_grad, {name} writes to a tensor that needs a gradient")
            if not required_grad and tensor.layout == torch.strided:
                self._overwritten |= dict.fromkeys(self._variables.get(memory_of(tensor), ()), name)
        results = _tensors_in(args[0] if name == "__setitem__" else result)
        if any(tensor.requires_grad for tensor in results):
            self._refuse_overwritten(operands)
        self._note(results)
        return result

    def check_outputs(self, outputs: Iterable[torch.Tensor]) -> None:
        outputs = list(outputs)
        self._refuse_overwritten(outputs)
        _refuse_own_backward(outputs)

    def _note(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor.requires_grad and tensor.layout == torch.strided:
                self._variables.setdefault(memory_of(tensor), {})[id(tensor)] = tensor

    def _refuse_overwritten(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if writer := self._overwritten.get(id(tensor)):
                raise NotImplementedError(
                    f"{writer} writes through .data, detach() or no_grad to a tensor whose gradient is needed later"
                )


def _stops_gradient(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name == "requires_grad_" or func == _REQUIRES_GRAD.__set__:
        return not all((*args[1:], *kwargs.values()))
    return name == "detach_"


def _without_gradient(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    def detached(values: Any) -> Any:
        return tree_map_only(torch.Tensor, torch.Tensor.detach, values)

    if args and (name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))):
        return func(args[0], *detached(args[1:]), **detached(kwargs))
    if kwargs.get("out") is not None:
        return func(*detached(args), **(detached(kwargs) | {"out": kwargs["out"]}))
    result = func(*args, **kwargs)
    given = set(map(id, tree_leaves((args, kwargs))))
    return result if all(id(tensor) in given for tensor in _tensors_in(result)) else detached(result)


def _has_hooks(node: Any) -> bool:
    """A node does not list its hooks, but a new one's handle leads to the dictionary that it shares with them."""
    for register in (node.register_hook, node.register_prehook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def _refuse_own_backward(outputs: Iterable[torch.Tensor]) -> None:
    """Weft would differentiate the forward of an autograd.Function, which need not give what its backward does."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        is_wefts = type(node).__name__.startswith("GeneratedBackwardFor_weft_")  # the engine has the same rule
        if isinstance(node, torch.autograd.function.BackwardCFunction) and not is_wefts:
            raise NotImplementedError(
                f"{type(node).__name__} is a backward written in Python, which a file cannot hold"
            )
        if _has_hooks(node):
            raise NotImplementedError(f"the model puts a hook on {node.name()}, which a file cannot hold")
        seen.add(node)
        pending += [before for before, _ in node.next_functions]


def refuse_backward_hooks(model: torch.nn.Module) -> None:
    """Those that were there before the trace."""
    for name, module in model.named_modules():
        if has_backward_hooks(module):
            where = f"the module {name!r}" if name else "the model"
            raise NotImplementedError(f"{where} has a backward hook, which a file cannot hold")
    for name, parameter in model.named_parameters():
        if has_gradient_hooks(parameter) and parameter.requires_grad:
            raise NotImplementedError(f"the parameter {name!r} has a hook on its gradient, which a file cannot hold")
