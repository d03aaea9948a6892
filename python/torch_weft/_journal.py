"""Finds what a call changes, and puts it back."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._compat import OpOverload, TorchDispatchMode, formal_arguments, is_in_backward, memory_of, set_version, version_of
from ._nodes import by_name, tensors_in
from ._snapshot import Snapshot

# Norms and observers write to these, though their schemas may not say so.
_STATISTICS = ("running_mean", "running_var", "running_min", "running_max")


class OpMode(TorchDispatchMode):
    """Sees each op that eager PyTorch runs. A higher-order op passes as a whole."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(op, args, kwargs or {}) if isinstance(op, OpOverload) else op(*args, **(kwargs or {}))

    def run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def written_by(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    written, named = [], by_name(op, args, kwargs)
    for formal in formal_arguments(op):
        if formal.name in _STATISTICS or (formal.alias_info is not None and formal.alias_info.is_write):
            written += tensors_in(named[formal.name])
    return written


class Journal(OpMode):
    """Notes the tensors from outside that a call reads and writes, and the modules that it calls.

    It goes by the ops that run, so it also finds what a function reaches through its closure.
    """

    def __init__(self) -> None:
        super().__init__()
        # By id. These need a gradient, and these are written to.
        self.variables: dict[int, torch.Tensor] = {}
        self.written: dict[int, torch.Tensor] = {}
        self.modules: dict[int, torch.nn.Module] = {}
        self.saw_backward = False
        self._made: set[int] = set()
        self._seen: set[int] = set()
        self._overwritten: set[int] = set()
        self._undo: list[Callable[[], object]] = []
        self.objects = Snapshot()

    @contextlib.contextmanager
    def watching(self, note_optimizer: Callable[[torch.optim.Optimizer], object]) -> Iterator[None]:
        thread = threading.get_ident()
        self._made.clear()
        self._seen.clear()

        def note(module: torch.nn.Module, _: Any) -> None:
            if threading.get_ident() == thread:
                self.note_module(module)

        def note_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            if threading.get_ident() == thread:
                note_optimizer(optimizer)

        with (
            torch.nn.modules.module.register_module_forward_pre_hook(note),
            register_optimizer_step_pre_hook(note_step),
            self,
        ):
            yield

    def restore(self) -> None:
        # Backwards, since a later note may hold what an earlier write left.
        for undo in reversed(self._undo):
            undo()
        self.objects.restore()

    def has_made(self, tensor: torch.Tensor) -> bool:
        return memory_of(tensor) in self._made

    def has_written(self, tensor: torch.Tensor) -> bool:
        return memory_of(tensor) in self._overwritten

    def note_module(self, root: torch.nn.Module) -> None:
        for module in () if id(root) in self.modules else root.modules():
            if id(module) in self.modules:
                continue
            if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
                raise ValueError(f"got a {type(module).__name__} that has no parameters yet; call the model once first")
            self.modules[id(module)] = module
        self.objects.note(root)

    def run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        self.saw_backward |= is_in_backward()
        operands = tensors_in([*args, *kwargs.values()])
        memories = [memory_of(tensor) for tensor in operands]
        for tensor, memory in zip(operands, memories, strict=True):
            # One with a history counts only if it is not this call's view of a tensor that was seen before.
            if memory not in self._made and tensor.requires_grad and (tensor.is_leaf or memory not in self._seen):
                self._note_variable(tensor)
        self._seen.update(memories)
        for tensor in written_by(op, args, kwargs):
            is_noted = id(tensor) in self.written and self.has_written(tensor)
            if not self.has_made(tensor) and not is_noted:
                self._note_write(tensor)
        for generator in (*args, *kwargs.values()):
            if isinstance(generator, torch.Generator):
                self._undo.append(functools.partial(generator.set_state, generator.get_state()))
        result = op(*args, **kwargs)
        self._made.update(set(map(memory_of, tensors_in(result))).difference(memories))
        return result

    def _note_variable(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self.variables and tensor.is_leaf:
            self._undo.append(functools.partial(setattr, tensor, "grad", tensor.grad))
        self.variables[id(tensor)] = tensor

    def _note_write(self, tensor: torch.Tensor) -> None:
        values, version = tensor.detach().clone(), version_of(tensor)
        # The tensor itself may be pointed at other memory later.
        target = tensor.detach() if tensor.layout == torch.strided else tensor

        def undo() -> None:
            target.data.copy_(values)
            if tensor.shape != values.shape:
                tensor.data = target
            # A backward pass that the user has yet to run may have saved it.
            set_version(tensor, version)

        self.written[id(tensor)] = tensor
        self._overwritten.add(memory_of(tensor))
        self._undo.append(undo)
