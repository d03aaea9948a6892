"""safetensors has a closed list of devices. peft and others ask it for whichever accelerator PyTorch has."""

import sys
from typing import Any

import torch


class _OnDevice:
    """An open file, or a slice of one, whose tensors come through the CPU."""

    def __init__(self, source: Any, device: torch.device) -> None:
        self._source, self._device = source, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __enter__(self) -> "_OnDevice":
        return _OnDevice(self._source.__enter__(), self._device)

    def __exit__(self, *failure: object) -> Any:
        return self._source.__exit__(*failure)

    def __getitem__(self, index: Any) -> Any:
        return self._source[index].to(self._device)

    def get_slice(self, name: str) -> "_OnDevice":
        return _OnDevice(self._source.get_slice(name), self._device)

    def get_tensor(self, name: str) -> Any:
        return self._source.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._source.offset_keys()}


def adapt(module: Any) -> None:
    open_file = module.safe_open

    def safe_open(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if not str(device).startswith("weft"):
            return open_file(filename, framework, device, **options)
        return _OnDevice(open_file(filename, framework, "cpu", **options), torch.device(device))

    module.safe_open = safe_open
    vars(sys.modules["safetensors"])["safe_open"] = safe_open
