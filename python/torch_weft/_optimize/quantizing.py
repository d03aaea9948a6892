"""Chooses the weights to quantise, and puts quantised ones in their places."""

import collections
from collections.abc import Sequence
from typing import Any

import torch

from .._compat import weight_tables
from .._compile.importer import runs_on
from .._quantized import QuantizedWeight

_BITS = {"int8": 8, "int4": 4}
# A smaller side would be mostly padding, and such weights, routers and classifiers among them, are few bytes.
_SMALLEST_SIDE = 16

Places = list[tuple[torch.nn.Module, str]]


def read_bits(quantize: Any) -> int | None:
    if quantize is not None and (not isinstance(quantize, str) or quantize.strip().lower() not in _BITS):
        raise ValueError(f"optimize: got quantize={quantize!r}, expected 'int8', 'int4' or None")
    return None if quantize is None else _BITS[quantize.strip().lower()]


def quantize_layers(model: torch.nn.Module, bits: int) -> None:
    """Those of linear layers, convolutions of one tap and embeddings, whose rows are known to be their outputs."""
    for name, parameter in model.named_parameters():
        if not runs_on(parameter.device):
            raise ValueError(
                f"optimize: got {name!r} on {parameter.device} to quantise, "
                "expected it on the CPU, on a weft device, or on CUDA if WEFT_DEVICES names that"
            )
    known = [each.weight for each in model.modules() if _is_linear(each)]
    done = {weight.bits for weight in known if isinstance(weight, QuantizedWeight)}
    if done and min(done) != bits:
        raise ValueError(f"optimize: got a model in {min(done)} bits to quantise to {bits}, expected one in floats")
    model.requires_grad_(False)
    for places in _places(model).values():
        modules = [module for module, name in places if name == "weight"]
        tables = [module for module in modules if isinstance(module, torch.nn.Embedding)]
        is_known = tables or any(map(_is_linear, modules))
        if is_known and all(table.max_norm is None for table in tables):
            # An error in an embedding is in the activations from the start, and is not averaged away in any sum.
            _replace(places, 8 if tables else bits, False)


def _is_linear(module: torch.nn.Module) -> bool:
    """With more taps each activation would be rounded once for each, which is slower than Winograd's floats."""
    if isinstance(module, (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)):
        return max(module.kernel_size) == module.groups == 1 and (
            isinstance(module.padding, str) or not any(module.padding)
        )
    return isinstance(module, torch.nn.Linear)


def quantize_factors(model: torch.nn.Module, factors: Sequence[tuple[torch.Tensor, bool]], bits: int) -> bool:
    """Other parameters show only in use that they are a product's weight, and which way round. True if any did."""
    places = _places(model) if factors else {}
    has_changed = False
    for weight, is_transposed in factors:
        if id(weight) in places:
            has_changed |= _replace(places.pop(id(weight)), bits, is_transposed)
    return has_changed


def _places(model: torch.nn.Module) -> dict[int, Places]:
    found = collections.defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            found[id(parameter)].append((module, name))
    return found


def _replace(places: Places, bits: int, is_transposed: bool) -> bool:
    weight = getattr(*places[0])
    is_float = type(weight) is torch.nn.Parameter and weight.dtype in (torch.float32, torch.bfloat16, torch.float16)
    is_matrix = weight.dim() >= 2 and all(size == 1 for size in weight.shape[2:])
    if not is_float or not is_matrix or min(weight.shape[:2]) < _SMALLEST_SIDE or weight.requires_grad:
        return False
    with torch.inference_mode(False):
        made = QuantizedWeight.of(weight, bits, is_transposed)
        quantized: Any = torch.nn.Parameter(made, requires_grad=False)
        quantized.error = made.error
    for module, name in places:
        weight_tables(module)[0][name] = quantized
        module.register_state_dict_post_hook(dequantize_state)
    return True


def dequantize_state(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """A state dict holds plain tensors, so that whatever saves or loads one goes on working."""
    for name, _ in module.named_parameters(recurse=False, remove_duplicate=False):
        if isinstance(weight := state.get(prefix + name), QuantizedWeight):
            state[prefix + name] = weight.dequantized()
