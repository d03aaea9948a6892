"""One adapter for each library that does not know the device. Each is applied once its library has been imported."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# By the library's module: the adapter's module and function, which gets the former.
_ADAPTERS = {
    "lightning.fabric.connector": ("lightning", "adapt_fabric"),
    "lightning.pytorch.trainer.connectors.accelerator_connector": ("lightning", "adapt_trainer"),
    "pytorch_lightning.trainer.connectors.accelerator_connector": ("lightning", "adapt_trainer"),
    "safetensors.torch": ("safetensors", "adapt"),
    "torch._inductor.compile_fx": ("inductor", "adapt"),
    "torchao.prototype.quantization.int4.int4_opaque_tensor": ("torchao", "adapt"),
    "transformers.trainer": ("transformers", "adapt"),
}


def register() -> None:
    sys.meta_path.insert(0, _Watcher())
    for name in _ADAPTERS.keys() & sys.modules.keys():
        _adapt(sys.modules[name])


def _adapt(module: ModuleType) -> None:
    adapter, function = _ADAPTERS[module.__name__]
    getattr(importlib.import_module(f"{__name__}.{adapter}"), function)(module)


class _Watcher:
    """Lets the other finders find those modules, and adapts each after it has run."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self and name in _ADAPTERS)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve others too
                    _adapt(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
