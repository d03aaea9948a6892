"""RNN, GRU and LSTM layers as one op for each layer and direction, whatever the sequence's length."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ._compat import OpOverload, is_transformed
from ._compile.single_op import run_op
from ._nodes import aten

_Tensor = torch.Tensor
_CELLS = {"lstm": "lstm", "gru": "gru", "rnn_tanh": "tanh", "rnn_relu": "relu"}
LAYERS = {getattr(getattr(aten, name), form): cell for name, cell in _CELLS.items() for form in ("input", "data")}
_SAVED_BLOCKS = {"lstm": 5, "gru": 4}
_SETTINGS = "Tensor? batch_sizes, str cell, bool reverse) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"

_library = torch.library.Library("weft", "FRAGMENT")
_library.define(f"recurrence(Tensor gates, Tensor weight, Tensor? bias, Tensor hidden, Tensor? state, {_SETTINGS}")
_library.define(
    "recurrence_backward(Tensor grad, Tensor grad_hidden, Tensor grad_state, Tensor weight, Tensor saved, "
    f"Tensor previous, {_SETTINGS}"
)


def run_layers(op: OpOverload, x: _Tensor, *rest: Any) -> Any:
    """What one of LAYERS gives, or NotImplemented for what is left to PyTorch, such as an LSTM with projections."""
    cell, is_packed = LAYERS[op], isinstance(rest[0], _Tensor) and not isinstance(rest[2], bool)
    sizes = rest[0].to(x.device) if is_packed else None
    first, weights, has_biases, layers, dropout, is_training, is_bidirectional, *is_batch_first = rest[is_packed:]
    hidden, state = first if cell == "lstm" else (first, None)
    directions, each = 1 + is_bidirectional, 4 if has_biases else 2
    if len(weights) != layers * directions * each or not x.is_floating_point() or is_transformed():
        return NotImplemented
    if any(is_batch_first):
        x = x.transpose(0, 1)
    if any(size == 0 for size in (*x.shape, *hidden.shape)):
        return NotImplemented

    rows, ends = x.flatten(0, -2), []
    for layer in range(layers):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            input_weight, weight, *biases = weights[index * each : (index + 1) * each]
            gates = F.linear(rows, input_weight, biases[0] if biases else None)
            output, *last, _, _ = torch.ops.weft.recurrence.default(
                gates,
                weight.to(gates.dtype),  # which autocast may have chosen
                biases[1] if biases else None,
                hidden[index],
                None if state is None else state[index],
                sizes,
                cell,
                index % directions == 1,
            )
            outputs.append(output)
            ends.append(last)
        rows = torch.cat(outputs, 1) if is_bidirectional else outputs[0]
        if dropout and is_training and layer < layers - 1:
            rows = torch.dropout(rows, dropout, True)

    y = rows if is_packed else rows.unflatten(0, x.shape[:2])
    results = [y.transpose(0, 1) if any(is_batch_first) else y, *map(torch.stack, zip(*ends, strict=True))]
    if cell == "gru":  # under autocast, PyTorch's keeps the dtype of the first hidden state
        results = [result.to(torch.promote_types(result.dtype, hidden.dtype)) for result in results]
    return tuple(results[: 3 if cell == "lstm" else 2])


class RunningLayers(torch.overrides.TorchFunctionMode):
    """Under it, nn.RNN, nn.GRU and nn.LSTM use the engine without being traced."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", None)
        if name in _CELLS and args[0].is_cpu:
            result = run_layers(getattr(aten, name).data, *args)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs or {})


def cell_step(cell: str, x: _Tensor, h: _Tensor, hidden: _Tensor, state: _Tensor) -> tuple[_Tensor, _Tensor]:
    """In ops that have derivatives of every kind. `x` and `h` are the input's and the hidden state's gates."""
    if cell == "lstm":
        entry, forget, candidate, output = (x + h).chunk(4, -1)
        state = forget.sigmoid() * state + entry.sigmoid() * candidate.tanh()
        return output.sigmoid() * state.tanh(), state
    if cell == "gru":
        (x_reset, x_update, x_new), (h_reset, h_update, h_new) = x.chunk(3, -1), h.chunk(3, -1)
        candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
        return candidate + (x_update + h_update).sigmoid() * (hidden - candidate), state
    return (x + h).tanh() if cell == "tanh" else (x + h).relu(), state


def _unrolled(tensors: Sequence[Any], cell: str, is_reversed: bool) -> tuple[_Tensor, _Tensor, _Tensor]:
    gates, weight, bias, hidden, state, sizes = tensors
    bias, hidden = None if bias is None else bias.to(weight.dtype), hidden.to(weight.dtype)
    state = torch.zeros_like(hidden) if state is None else state.to(weight.dtype)
    steps = list(gates.split(hidden.shape[0] if sizes is None else sizes.tolist()))
    for index in sorted(range(len(steps)), reverse=is_reversed):
        live = steps[index].shape[0]
        new = cell_step(cell, steps[index], F.linear(hidden[:live], weight, bias), hidden[:live], state[:live])
        steps[index], hidden, state = new[0], torch.cat([new[0], hidden[live:]]), torch.cat([new[1], state[live:]])
    return torch.cat(steps), hidden, state


def _results_like(gates: _Tensor, weight: _Tensor, bias: Any, hidden: _Tensor, *rest: Any) -> tuple[_Tensor, ...]:
    rows, width, wide = gates.shape[0], weight.shape[1], torch.promote_types(weight.dtype, torch.float32)
    shown = [weight.new_empty(sizes) for sizes in ((rows, width), hidden.shape, hidden.shape)]
    return *shown, *(weight.new_empty((rows, n * width), dtype=wide) for n in (_SAVED_BLOCKS.get(rest[2], 1), 1))


def _gradients_like(grad: _Tensor, last: _Tensor, _: Any, weight: _Tensor, *rest: Any) -> tuple[_Tensor, ...]:
    sizes = (grad.shape[0], weight.shape[0]), weight.shape, weight.shape[:1], last.shape, last.shape
    return tuple(map(weight.new_empty, sizes))


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    *tensors, ctx.cell, ctx.is_reversed = inputs
    ctx.save_for_backward(*output[3:], *tensors)
    ctx.mark_non_differentiable(*output[3:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *given: Any) -> Any:
    saved, previous, *tensors = ctx.saved_tensors
    _, weight, _, hidden, _, sizes = tensors
    shapes = previous.shape, hidden.shape, hidden.shape
    tangents = [weight.new_zeros(()).expand(each) if g is None else g for g, each in zip(given, shapes, strict=False)]
    needs = ctx.needs_input_grad
    if not torch.is_grad_enabled() and not is_transformed(*tangents):
        op = torch.ops.weft.recurrence_backward.default
        gradients = op(*tangents, weight, saved, previous, sizes, ctx.cell, ctx.is_reversed)
        return *(gradient if needs[index] else None for index, gradient in enumerate(gradients)), None, None, None
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view of its own gives each a partial derivative, even if one was made from another.
        tensors = [x.view_as(x) if needs[index] else x for index, x in enumerate(tensors)]
        pairs = zip(_unrolled(tensors, ctx.cell, ctx.is_reversed), tangents, strict=True)
    outputs, tangents = map(list, zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True))
    wanted = [x for index, x in enumerate(tensors) if needs[index]]
    found = iter(torch.autograd.grad(outputs, wanted, tangents, create_graph=keeps_graph, allow_unused=True))
    return tuple(next(found) if is_needed else None for is_needed in needs)


def _run(op: str, orders: list[Any], *args: Any) -> Any:
    return run_op(op, args, orders)


_library.impl("recurrence", functools.partial(_run, "weft.recurrence", [(0, 1)] * 5), "CPU")
_library.impl(
    "recurrence_backward",
    functools.partial(_run, "weft.recurrence_backward", [(0, 1), (0, 1), (0,), (0, 1), (0, 1)]),
    "CPU",
)
torch.library.register_fake("weft::recurrence", _results_like, lib=_library)
torch.library.register_fake("weft::recurrence_backward", _gradients_like, lib=_library)
torch.library.register_autograd("weft::recurrence", _backward, setup_context=_save, lib=_library)
