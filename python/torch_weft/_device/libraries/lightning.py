"""accelerator="weft" for Lightning's Trainer and for Fabric.

The registry takes the accelerator. But for one that it does not know, Lightning would choose a strategy on the CPU and
autocast for CUDA, so those two choices are mended.
"""

import functools
from typing import Any

import torch

from .. import module as weft


class _Accelerator:
    def setup_device(self, device: torch.device) -> None:
        weft.set_device(device)

    def teardown(self) -> None:
        weft.empty_cache()

    def get_device_stats(self, device: Any) -> dict[str, int]:
        return {"allocated_bytes": weft.memory_allocated(device), "reserved_bytes": weft.memory_reserved(device)}

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        """A count, or a list of indices."""
        listed = list(range(int(devices))) if isinstance(devices, (int, str)) else list(devices)
        if len(listed) != 1 or not 0 <= listed[0] < weft.device_count():
            raise ValueError(f"got devices={devices!r}, expected 1, or one index below {weft.device_count()} in a list")
        return listed

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("weft", index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "weft"


def adapt_trainer(module: Any) -> None:
    _adapt(module, module._AcceleratorConnector, module.AcceleratorRegistry)


def adapt_fabric(module: Any) -> None:
    _adapt(module, module._Connector, module.ACCELERATOR_REGISTRY)


def _adapt(module: Any, connector: Any, registry: Any) -> None:
    accelerator = type(module.Accelerator)("WeftAccelerator", (_Accelerator, module.Accelerator), {})
    registry.register("weft", accelerator, description="Weft's device", override=True)
    choose_strategy, choose_precision = connector._choose_strategy, connector._check_and_init_precision

    @functools.wraps(choose_strategy)
    def strategy_on_the_device(self: Any) -> Any:
        strategy = choose_strategy(self)
        if isinstance(self.accelerator, accelerator) and isinstance(strategy, module.SingleDeviceStrategy):
            return module.SingleDeviceStrategy(device=self._parallel_devices[0])
        return strategy

    @functools.wraps(choose_precision)
    def precision_on_the_device(self: Any) -> Any:
        asked = vars(self).get("_precision_flag", vars(self).get("_precision_input"))
        is_plugged = vars(self).get("_precision_plugin_flag", vars(self).get("_precision_instance")) is not None
        if isinstance(self.accelerator, accelerator) and asked in ("16-mixed", "bf16-mixed") and not is_plugged:
            return module.MixedPrecision(asked, "weft", torch.amp.GradScaler("weft") if asked == "16-mixed" else None)
        return choose_precision(self)

    connector._choose_strategy, connector._check_and_init_precision = strategy_on_the_device, precision_on_the_device
