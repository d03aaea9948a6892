"""PyTorch's recurrent layers on the device, which it would run step by step, with cells that have no forward mode."""

import functools
from typing import Any

import torch

from .._compat import OpOverload, call_kernel, is_transformed
from .._compile.program import is_cpu_engine
from .._nodes import aten
from .._recurrent import LAYERS, cell_step, run_layers

_library = torch.library.Library("aten", "IMPL")


def register() -> None:
    for op in LAYERS:
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            _library.impl(op, functools.partial(_layers, op), key)
    _library.impl(aten._thnn_fused_lstm_cell.default, _lstm_cell, "AutogradPrivateUse1")
    _library.impl(aten._thnn_fused_gru_cell.default, _gru_cell, "AutogradPrivateUse1")


def _layers(op: OpOverload, *args: Any) -> Any:
    result = run_layers(op, *args) if is_cpu_engine(args[0].device) else NotImplemented
    return call_kernel(op, "CompositeImplicitAutograd", *args) if result is NotImplemented else result


def _biased(gates: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return gates if bias is None else gates + bias


# The last result of each is for the fused backward op alone.


def _lstm_cell(x: torch.Tensor, h: torch.Tensor, state: torch.Tensor, x_bias: Any = None, h_bias: Any = None) -> Any:
    if not is_transformed():
        return call_kernel(aten._thnn_fused_lstm_cell.default, "Autograd", x, h, state, x_bias, h_bias)
    return *cell_step("lstm", _biased(x, x_bias), _biased(h, h_bias), state, state), state.new_empty(0)


def _gru_cell(x: torch.Tensor, h: torch.Tensor, old: torch.Tensor, x_bias: Any = None, h_bias: Any = None) -> Any:
    if not is_transformed():
        return call_kernel(aten._thnn_fused_gru_cell.default, "Autograd", x, h, old, x_bias, h_bias)
    return cell_step("gru", _biased(x, x_bias), _biased(h, h_bias), old, old)[0], old.new_empty(0)
