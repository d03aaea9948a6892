"""What `optimize` puts on each module. The outermost one that is called takes the call, with all that it calls.

Inference goes to the tracer, whose traces serve all sizes. What that cannot capture, training above all, goes through
Dynamo to the back end.
"""

import contextlib
import copy
import dataclasses
import logging
import threading
import types
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from .. import _native
from .._compat import (
    CALL_ATTRIBUTE,
    call_with_hooks,
    dynamo_callback,
    function_mode_count,
    graph_breaks,
    is_intercepted,
    never_compile_alone,
    tracing_all_modules,
    uncompiled,
)
from .._compile.whole_ops import keeping_ops_whole
from .._recurrent import RunningLayers
from .graph import Uncapturable
from .objects import Path
from .quantizing import quantize_factors, quantize_layers, read_bits
from .trace import Trace, modes_now, without_collection
from .weights import SharedConstants

_LOG = logging.getLogger("torch_weft")
MOST_TRACES = 16
# A trace costs as much as many calls. A module that needs new ones faster than calls earn them is left to Dynamo.
_CALLS_TO_EARN_A_TRACE = 16
_COST_OF_A_TRACE_FOR_ONCE = 4
_MISSED: Any = object()
_tracing = threading.RLock()


class _Thread(threading.local):
    is_inside = False


_thread = _Thread()


@contextlib.contextmanager
def as_written() -> Iterator[None]:
    """Under it, this thread's calls run the modules' own Python."""
    before, _thread.is_inside = _thread.is_inside, True
    try:
        yield
    finally:
        _thread.is_inside = before


def is_frozen(model: Any) -> bool:
    entry = getattr(getattr(model, "__self__", model), CALL_ATTRIBUTE, None)
    return isinstance(entry, Entry) and entry.settings.freeze


@dataclasses.dataclass
class Settings:
    """Of one call of `optimize`."""

    model: torch.nn.Module
    freeze: bool
    bits: int | None
    constants: SharedConstants = dataclasses.field(default_factory=SharedConstants)
    has_warned: bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Settings":
        return Settings(memo.get(id(self.model), self.model), self.freeze, self.bits)

    def warn(self, part: str, reason: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(f"torch_weft.optimize leaves {part} to PyTorch: {reason}", stacklevel=2)


def optimize(model: torch.nn.Module, freeze: bool, quantize: str | None) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"optimize: got a {type(model).__name__}, expected a torch.nn.Module")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("optimize: got a TorchScript module, expected the Python module that it was made from")
    if not isinstance(freeze, bool):
        raise ValueError(f"optimize: got freeze={freeze!r}, expected True or False")
    _native.are_fallbacks_errors()  # so that a misspelt setting is named now
    model = uncompiled(model)
    settings = Settings(model, freeze or quantize is not None, read_bits(quantize))
    if settings.bits is not None:
        quantize_layers(model, settings.bits)
    for module in model.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            _install(module, settings)


def _install(module: torch.nn.Module, settings: Settings) -> "_Heir":
    heir = _Heir(module, settings)
    vars(module).update({CALL_ATTRIBUTE: Entry(module, settings), "_weft_heir": heir})
    return heir


@dataclasses.dataclass
class _Heir:
    """Gives a module's deep copy an entry of its own. A pickle has none, so that it opens without Weft."""

    module: torch.nn.Module
    settings: Settings

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Heir | None":
        twin = memo.get(id(self.module))
        return None if twin is None else _install(twin, copy.deepcopy(self.settings, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


class Entry:
    def __init__(self, module: torch.nn.Module, settings: Settings) -> None:
        self.module, self.settings = module, settings
        self.traces: list[Trace] = []
        self._credit = float(MOST_TRACES)
        self._integers: dict[Path, int] = {}
        self._varying: set[Path] = set()
        # Why calls of each kind cannot be traced.
        self.refusals: dict[Hashable, str] = {}
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Neither tracer can follow a packed sequence's sizes, and a layer is one op anyway.
        is_packed = isinstance(self.module, torch.nn.RNNBase) and isinstance(next(iter(args), None), PackedSequence)
        if is_packed and (torch.compiler.is_compiling() or dynamo_callback() is not None or not _thread.is_inside):
            return torch.compiler.disable(_call_layers)(self.module, args, kwargs)
        if torch.compiler.is_compiling() or _thread.is_inside or dynamo_callback() is not None:
            return call_with_hooks(self.module, *args, **kwargs)
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _thread.is_inside = True
        refusals = self.refusals
        try:
            if is_intercepted():
                self.settings.warn(self._name(), "a dispatch mode, a function transform or a tracer is active")
                return call_with_hooks(self.module, *args, **kwargs)
            result = _MISSED if function_mode_count() else self._by_trace(args, kwargs)
            return self._by_dynamo(args, kwargs) if result is _MISSED else result
        except Exception:
            self.refusals = refusals  # a bad call says nothing of later ones
            raise
        finally:
            _thread.is_inside = False

    def _name(self) -> str:
        return type(self.module).__name__

    def _by_trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        modes = modes_now()
        kind = (modes, self.module.training, len(args), *kwargs)
        try:
            for trace in self.traces:
                if (match := trace.match(args, kwargs, modes)) is not None:
                    self._credit = min(self._credit + 1 / _CALLS_TO_EARN_A_TRACE, MOST_TRACES)
                    break
            else:
                if kind in self.refusals or self._credit < 1:
                    return _MISSED
                with _tracing, without_collection():
                    trace = self._new_trace(args, kwargs)
                if (match := trace.match(args, kwargs, modes)) is None:
                    raise Uncapturable("its tensors overlap, or change as it runs")
            variant = trace.variant_for(match.values)
        except Uncapturable as refusal:
            self._refuse(kind, str(refusal))
            return _MISSED
        except Exception as error:
            reason = f"tracing it raised {type(error).__name__}: {error}"
        else:
            return trace.run(variant, match)
        result = call_with_hooks(self.module, *args, **kwargs)  # which raises again if the call itself is at fault
        self._refuse(kind, reason)
        return result

    def _refuse(self, kind: Hashable, reason: str) -> None:
        _LOG.info("%s is compiled by Dynamo, since %s", self._name(), reason)
        self.refusals = dict(list(self.refusals.items())[-MOST_TRACES:]) | {kind: reason}

    def _new_trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
        settings = self.settings
        shared = settings.constants if settings.freeze else None
        if any(trace.is_gone for trace in self.traces):
            settings.constants.forget()
        self.traces = [trace for trace in self.traces if not trace.is_gone]
        self._varying |= {
            path for path, value in _integers_in(args, kwargs, self._integers) if value != self._integers[path]
        }
        trace = Trace(self.module, args, kwargs, self._varying, shared, (Entry, _Heir))
        if settings.bits is not None and quantize_factors(self.module, trace.right_factors(), settings.bits):
            trace = Trace(self.module, args, kwargs, self._varying, shared, (Entry, _Heir))
        self._integers = dict(list((self._integers | trace.integers).items())[-4096:])
        self._credit -= _COST_OF_A_TRACE_FOR_ONCE if trace.is_for_once else 1
        if not trace.is_for_once:
            self.traces = [trace, *self.traces[: MOST_TRACES - 1]]
        return trace

    def _by_dynamo(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._compiled is None:
            # Dynamo keeps its graphs, and counts them against its limit, by code object.
            own = types.FunctionType(_call_module.__code__.replace(), globals())
            self._compiled = torch.compile(own, backend="weft", options={"freeze": self.settings.freeze})
        known = len(graph_breaks())
        with tracing_all_modules(), keeping_ops_whole():
            result = self._compiled(self.module, args, kwargs)
        for found in graph_breaks(known)[:1]:
            frame = found.user_stack[-1] if found.user_stack else None
            place = f" ({frame.filename}, line {frame.lineno})" if frame else ""
            self.settings.warn(f"a part of {self._name()}{place}", found.reason.strip().partition("\n")[0])
        return result


def _call_module(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module(*args, **kwargs)


def _call_layers(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with RunningLayers():
        return call_with_hooks(module, *args, **kwargs)


def _integers_in(args: tuple[Any, ...], kwargs: dict[str, Any], paths: dict[Path, int]) -> list[tuple[Path, int]]:
    """Those of a call's that lie where an earlier call had one."""
    found = []
    for path in paths:
        value: Any = {"args": args, "kwargs": kwargs}
        try:
            for key in path:
                value = vars(value) if key == "__dict__" else value[key]
        except (LookupError, TypeError):
            continue
        found.append((path, value))
    return [(path, value) for path, value in found if type(value) is int]


never_compile_alone(Entry.__call__)
