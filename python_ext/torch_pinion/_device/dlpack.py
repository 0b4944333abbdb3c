"""DLPack for device tensors, which PyTorch rejects once the PrivateUse1 device is renamed."""

import functools
from typing import Any

from torch import Tensor
from torch.utils.dlpack import DLDeviceType

from .. import _C, _compat

shares_with_the_cpu = True  # as_cuda() turns it off, as a GPU's memory is not the CPU's


def _is_shared(tensor: Tensor) -> bool:
    return shares_with_the_cpu and _C.cpu_addressable(tensor.device.index)


def _is_ours(tensor: Tensor) -> bool:
    return tensor.device.type == _compat.device_type() and _compat.has_own_memory(tensor)


def install() -> None:
    """Exports CPU-addressable memory as CPU memory, which every DLPack consumer supports."""
    export, locate = Tensor.__dlpack__, Tensor.__dlpack_device__

    @functools.wraps(locate)
    def locate_any(self: Tensor) -> Any:
        if not _is_ours(self):
            return locate(self)
        if _is_shared(self):
            return DLDeviceType.kDLCPU, 0
        return DLDeviceType.kDLExtDev, self.device.index

    @functools.wraps(export)
    def export_any(self: Tensor, **options: Any) -> Any:
        if _is_ours(self) and not self.requires_grad and _is_shared(self):
            wanted = options.get("dl_device")
            if wanted is None or wanted[0] == DLDeviceType.kDLCPU:
                self = _C.cpu_alias(self)
        return export(self, **options)

    Tensor.__dlpack__ = export_any  # type: ignore[method-assign]
    Tensor.__dlpack_device__ = locate_any  # type: ignore[method-assign]
