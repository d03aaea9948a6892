"""`torch_weft.load`: an exported file as a callable."""

import os
import threading
from typing import Any

import torch

from .. import _native
from .signature import check_plain


class ExportedModel:
    """Runs a file's inference graph on the CPU. Results need no gradient."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if b"\0" in os.fsencode(path):
            raise ValueError(f"got the path {path!r}, expected one without a null character")
        self._model = _native.StoredModel(os.fsencode(path))
        self.input_names = self._model.input_names()
        self._state = [(tensor, tensor.clone()) for tensor in self._model.state()]
        self._lock = threading.Lock()

    def __call__(self, /, *args: torch.Tensor, **kwargs: torch.Tensor) -> Any:
        """A dict of the outputs by name, or the tensor if the model gave a bare one."""
        names = self.input_names
        if len(args) > len(names) or sorted([*names[: len(args)], *kwargs]) != sorted(names):
            raise TypeError(f"got {len(args)} inputs by position and {list(kwargs)} by name, expected {names}")
        given = dict(zip(names, args, strict=False)) | kwargs
        for name, tensor in given.items():
            if not isinstance(tensor, torch.Tensor) or not tensor.is_cpu:
                what = f"tensor on {tensor.device}" if isinstance(tensor, torch.Tensor) else type(tensor).__name__
                raise TypeError(f"got a {what} as the input {name!r}, expected a tensor on the CPU")
            check_plain(name, tensor)
        inputs = [given[name].detach().resolve_conj().resolve_neg() for name in names]
        with self._lock:
            outputs = self._model.run(inputs, lambda: int(torch.randint(2**62, (), device="cpu")))
        return outputs["output"] if list(outputs) == ["output"] else outputs

    def reset(self) -> None:
        """Puts what calls have written to, such as a key-value cache, back as it is in the file."""
        with self._lock:
            for tensor, stored in self._state:
                tensor.copy_(stored)
