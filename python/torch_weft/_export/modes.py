"""Puts a model in training or in eval for a while. Its own `train` may write to weights, as LoRA layers do."""

import contextlib
from collections.abc import Iterator, Mapping

import torch

from .._journal import Journal
from .signature import Weight, digest, weights_of


@contextlib.contextmanager
def in_mode(model: torch.nn.Module, training: bool) -> Iterator[Journal]:
    """Afterwards the model is as it was. The journal knows what the switch read, made and wrote."""
    journal = Journal()
    try:
        journal.note_module(model)
        # A model in training keeps the parts that were set to eval, such as frozen batch norms.
        if not (training and model.training):
            with journal:
                model.train(training)
        yield journal
    finally:
        journal.restore()


def weights_to_store(model: torch.nn.Module, state: Mapping[str, torch.Tensor], training: bool) -> list[Weight]:
    """Both modes' graphs read one set of weights, so the modes have to agree on it."""
    for_inference = _weights_in(model, state, False)
    if not training:
        return for_inference
    weights = _weights_in(model, state, True)
    ours, theirs = ({name: w.tensor for w in each for name in w.names} for each in (weights, for_inference))
    for name in ours | theirs:
        if name not in ours or name not in theirs or not _are_equal(ours[name], theirs[name]):
            raise NotImplementedError(
                f"train() and eval() leave {name!r} with different values, and a file holds one for both modes.\n"
                "training=False exports for inference alone."
            )
    return weights


def _weights_in(model: torch.nn.Module, state: Mapping[str, torch.Tensor], training: bool) -> list[Weight]:
    # So that one which cannot be stored is refused before any of the model's code runs.
    weights_of(model, state, training)
    with in_mode(model, training) as journal:
        weights = weights_of(model, state, training)
        for weight in weights:
            values = weight.tensor.detach()
            weight.tensor = values.clone() if journal.has_written(values) else values
        return weights


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return (first.data_ptr(), first.stride()) == (second.data_ptr(), second.stride()) or digest(first) == digest(second)
