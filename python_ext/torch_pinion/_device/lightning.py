"""The device as one of Lightning's accelerators, under its own name. Lightning is optional."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch

from .. import _compat
from . import module as device_module

# For each trainer: its connector's module, the connector class, the registry, and the root package.
_TRAINERS = [
    *(
        (
            f"{root}.trainer.connectors.accelerator_connector",
            "_AcceleratorConnector",
            "AcceleratorRegistry",
            root,
        )
        for root in ("lightning.pytorch", "pytorch_lightning")
    ),
    *(
        (f"{root}.connector", "_Connector", "ACCELERATOR_REGISTRY", root)
        for root in ("lightning.fabric", "lightning_fabric")
    ),
]


def install() -> None:
    for name, connector, registry, root in _TRAINERS:
        _compat.when_imported(name, functools.partial(_plug_in, connector, registry, root))


class _Accelerator:
    def setup_device(self, device: torch.device) -> None:
        device_module.set_device(device)

    def teardown(self) -> None:
        device_module.empty_cache()

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return device_module.memory_stats(device)

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        if isinstance(devices, str):
            devices = (
                [int(each) for each in devices.split(",") if each]
                if "," in devices
                else int(devices)
            )
        count = device_module.device_count()
        indices = list(
            range(count if devices == -1 else devices) if isinstance(devices, int) else devices
        )
        if not indices or not set(indices) <= set(range(count)):
            raise ValueError(f"Lightning was given devices={devices}, but {count} are registered")
        return indices

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device(_compat.device_type(), index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        """Several devices would start more processes, which the user should have to ask for."""
        return 1

    is_available = staticmethod(device_module.is_available)
    name = staticmethod(_compat.device_type)


def _plug_in(connector_name: str, registry_name: str, root: str, connectors: ModuleType) -> None:
    base = importlib.import_module(f"{root}.accelerators").Accelerator
    accelerator = type("PinionAccelerator", (_Accelerator, base), {"__module__": __name__})
    connector, registry = (
        getattr(connectors, name, None) for name in (connector_name, registry_name)
    )
    is_known = all(
        hasattr(connector, name) for name in ("_choose_strategy", "_check_and_init_precision")
    )
    if connector is None or not is_known or registry is None or _compat.device_type() in registry:
        return
    registry.register(_compat.device_type(), accelerator)
    choose_strategy, choose_precision = (
        connector._choose_strategy,
        connector._check_and_init_precision,
    )

    def strategy_on_the_device(self: Any) -> Any:
        """Lightning's single-device strategy would use the CPU for an unknown accelerator."""
        strategy = choose_strategy(self)
        if isinstance(self.accelerator, _Accelerator) and not isinstance(strategy, str):
            return type(strategy)(device=self._parallel_devices[0])
        return strategy

    def precision_on_the_device(self: Any) -> Any:
        """Lightning's mixed precision would autocast and scale for `cuda`, not this device."""
        precision = choose_precision(self)
        if (
            isinstance(self.accelerator, _Accelerator)
            and getattr(precision, "device", None) == "cuda"
        ):
            name = _compat.device_type()
            scaler = None if precision.scaler is None else torch.GradScaler(name)
            return type(precision)(precision.precision, name, scaler)
        return precision

    connector._choose_strategy = strategy_on_the_device
    connector._check_and_init_precision = precision_on_the_device
