"""Calls the user's model again and again, eagerly or compiled, each time from the state in which it was given."""

import contextlib
import dataclasses
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .._compat import uncompiled, without_recompile_limit
from .._compile import backend, program
from .._journal import Journal
from .._optimize.entry import as_written, is_frozen
from .._snapshot import Snapshot

Watcher = Callable[[program.Program, list[Any]], list[Any]]
# Enough for the tensors of a key-value cache inside a model's output.
_DEEPEST_RESULT = 8


@contextlib.contextmanager
def watched(watcher: Watcher) -> Iterator[None]:
    """Hands this thread's programs to `watcher`, those of a device's backward pass too."""
    thread = threading.get_ident()
    if thread in program.watchers:
        raise RuntimeError("explain and check cannot be called from inside a model that one of them is running")
    program.watchers[thread] = watcher
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        del program.watchers[thread]


def comparable_values(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors and numbers inside a value, each with the way to it."""
    parts: list[tuple[str, Any]] = []
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, (int, float)):
        yield name, torch.tensor(float(value), dtype=torch.float32 if isinstance(value, float) else torch.float64)
    elif isinstance(value, Mapping):
        parts = [(f"[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, (list, tuple)):
        parts = [(f"[{index}]", item) for index, item in enumerate(value)]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    elif not callable(value) and not isinstance(value, type(sys)):
        parts = [(f".{key}", item) for key, item in getattr(value, "__dict__", {}).items()]
    for step, part in parts if depth < _DEEPEST_RESULT else ():
        yield from comparable_values(name + step, part, depth + 1)


class Trial:
    """One call of a model, with its backward pass if an output needs a gradient. Close it after the last run."""

    def __init__(self, model: Callable[..., Any], inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if not callable(model):
            raise TypeError(f"got a {type(model).__name__} as the model, expected a module or a function")
        original = uncompiled(model)
        self.name: str = getattr(original, "__qualname__", None) or type(original).__name__
        self._model, self._inputs, self._keywords = model, inputs, keywords
        # One that the user has compiled keeps its options.
        is_compiled = original is not model or hasattr(model, "get_compiler_config")
        options: Any = {"freeze": True} if is_frozen(model) else None
        self._compiled = model if is_compiled else torch.compile(model, backend=backend.compile_graph, options=options)
        self._tangents: dict[tuple[str, torch.Size], torch.Tensor] = {}
        self._journal = Journal()
        # A whole training step does. The first call tells.
        self._runs_backward: bool | None = None
        if isinstance(original, torch.nn.Module):
            self._journal.note_module(original)
        self._journal.objects.note(inputs, keywords, original)
        # The state that an optimizer makes in its first step stays until the end, or Dynamo would trace every call.
        self._optimizers = Snapshot()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
                self.eager(self._journal.watching(self._optimizers.note), keep=False)
                if self._optimizers.has_changed():
                    self.eager(self._journal.watching(self._journal.objects.note), keep=False)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._optimizers.restore()

    def eager(self, around: Any = None, keep: bool = True) -> dict[str, torch.Tensor]:
        """Runs inside the context manager `around`. Gives the outputs, what was written to, and the gradients."""
        with torch.compiler.set_stance("force_eager"):
            return self._run(self._model, around, keep)

    def compiled(self, around: Any, keep: bool = True) -> dict[str, torch.Tensor]:
        # Past the limit Dynamo would run the model eagerly, and there would be nothing to see.
        with without_recompile_limit():
            return self._run(self._compiled, around, keep)

    def _run(self, function: Callable[..., Any], around: Any, keep: bool) -> dict[str, torch.Tensor]:
        # What autocast has kept would hide a parameter from this call, or carry this call's noise into the next.
        torch.clear_autocast_cache()
        try:
            with around or contextlib.nullcontext(), as_written():
                outputs = dict(comparable_values("output", function(*self._inputs, **self._keywords)))
                gradients = self._gradients(outputs)
            if not keep:
                return {}
            names = self._names()
            written = [
                (f"the new value of {names.get(key, _unnamed(key, self._journal.written))}", tensor)
                for key, tensor in self._journal.written.items()
            ]
            derived = [
                (f"the gradient of {names.get(key, _unnamed(key, gradients))}", gradient)
                for key, gradient in gradients.items()
                if gradient is not None
            ]
            return {
                name: tensor.detach().to("cpu", copy=True) for name, tensor in (*outputs.items(), *written, *derived)
            }
        finally:
            torch.clear_autocast_cache()
            self._journal.restore()

    def _gradients(self, outputs: dict[str, torch.Tensor]) -> dict[int, torch.Tensor | None]:
        variables = dict(self._journal.variables)
        if self._runs_backward is None:
            self._runs_backward = self._journal.saw_backward
        if self._runs_backward:
            return {key: variable.grad for key, variable in variables.items() if variable.is_leaf}
        ends = {name: output for name, output in outputs.items() if output.grad_fn is not None}
        if not (ends and variables and torch.is_grad_enabled()):
            return {}
        # Random, since a tangent of ones would hide what a softmax or a norm takes out again.
        for name, end in ends.items():
            if (name, end.shape) not in self._tangents:
                generator = torch.Generator().manual_seed(len(self._tangents))
                values = torch.randn(end.shape, dtype=end.dtype, device="cpu", generator=generator)
                self._tangents[name, end.shape] = values.to(end.device)
        gradients = torch.autograd.grad(
            list(ends.values()),
            list(variables.values()),
            [self._tangents[name, end.shape] for name, end in ends.items()],
            # The history of such a tensor is the user's.
            retain_graph=not all(variable.is_leaf for variable in variables.values()),
            allow_unused=True,
        )
        return dict(zip(variables, gradients, strict=True))

    def _names(self) -> dict[int, str]:
        named = [*comparable_values("inputs", self._inputs)]
        named += [pair for name, value in self._keywords.items() for pair in comparable_values(name, value)]
        for module in self._journal.modules.values():
            named += [*module.named_parameters(), *module.named_buffers()]
        names: dict[int, str] = {}
        taken: set[str] = set()
        for name, tensor in named:
            if id(tensor) not in names:
                # Two modules of a closure may each have a `weight`.
                names[id(tensor)] = name if name not in taken else f"{name} ({len(names)})"
                taken.add(name)
        return names


def _unnamed(key: int, among: Mapping[int, Any]) -> str:
    return f"unnamed tensor {list(among).index(key)}"
