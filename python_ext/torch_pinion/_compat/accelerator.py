"""The part of `_compat` that changes PyTorch where it does not expect a PrivateUse1 device."""

import atexit
import contextlib
import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C
from . import device_type, when_imported


def install(device_module: ModuleType) -> None:
    _prefer_device_to_cuda(device_module)
    _keep_sparse_parameters()
    _use_the_cpus_collectives()
    atexit.register(_let_autograd_settle)
    # A lazy module's uninitialised parameters allow only listed methods. Add ours, beside `cuda`.
    move = getattr(Tensor, device_type())
    vars(nn.parameter)["UninitializedTensorMixin"]._allowed_methods.append(move)
    # These two take seconds to import.
    when_imported("torch._dynamo", lambda _: _register_device_interface(device_module))
    when_imported("torch.distributed.checkpoint.filesystem", _save_from_any_device)


def device_index(device: Any) -> int:
    """The device's index, as `torch.nn.parallel` computes it. It is -1 for the CPU."""
    return torch._utils._get_device_index(device, optional=True, allow_cpu=True)


def _prefer_device_to_cuda(device_module: ModuleType) -> None:
    """With a GPU present, `DataParallel` would choose `cuda` but use this device's streams."""
    original: Callable[[], Any] = torch._utils._get_available_device_type

    def available_device_type() -> Any:
        return device_type() if device_module.is_available() else original()

    for name in ("torch._utils", "torch.nn.parallel.data_parallel"):
        vars(sys.modules[name])["_get_available_device_type"] = available_device_type


def _use_the_cpus_collectives() -> None:
    """`batch_isend_irecv` asks a group for the device's backend, which is that of the CPU."""
    if not torch.distributed.is_available():
        return
    group_class: Any = torch.distributed.ProcessGroup
    get_backend = group_class._get_backend

    def get_backend_or_cpus(group: Any, device: torch.device) -> Any:
        is_ours = device.type == device_type()
        lacks_one = is_ours and all(each.type != device.type for each in group._device_types)
        return get_backend(group, torch.device("cpu") if lacks_one else device)

    group_class._get_backend = get_backend_or_cpus


def _let_autograd_settle() -> None:
    """After `backward()` returns, a device's thread may still take the GIL to drop its state.

    Once Python is finalising, that aborts the process, and autograd has no call that waits for it.
    """
    deadline = time.monotonic() + 2  # a daemon thread may go on training
    for status in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # the thread has ended
            while _is_busy_in_autograd(status.read_bytes()) and time.monotonic() < deadline:
                time.sleep(0.001)


def _is_busy_in_autograd(status: bytes) -> bool:
    name, _, fields = status.rpartition(b") ")
    return b"(pt_autograd_" in name and not fields.startswith(b"S")


def _keep_sparse_parameters() -> None:
    """`Module.to` would replace a COO parameter, and relabel a compressed one but not move it."""
    apply: Callable[..., Any] = nn.Module._apply

    @functools.wraps(apply)
    def apply_in_place(
        module: nn.Module, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        if not torch.__future__.get_overwrite_module_params_on_conversion():
            for parameter in module._parameters.values():
                if type(parameter) is nn.Parameter and parameter.layout != torch.strided:
                    _move_sparse(parameter, fn)
        return apply(module, fn, *args, **kwargs)

    nn.Module._apply = apply_in_place  # type: ignore[assignment, method-assign]


@torch.no_grad()
def _move_sparse(parameter: Tensor, fn: Callable[[Tensor], Tensor]) -> None:
    """Changes only the device. PyTorch then applies `fn` as usual, on the new device."""
    for tensor in (parameter, parameter.grad):
        if tensor is not None and tensor.layout != torch.strided:
            device = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device)).device
            kinds = {tensor.device.type, device.type}
            if device_type() in kinds and "meta" not in kinds and device != tensor.device:
                _C.set_sparse_data(tensor, tensor.to(device))


def _register_device_interface(device_module: ModuleType) -> None:
    from torch._dynamo.device_interface import DeviceInterface, register_interface_for_device

    def exchange_device(index: int) -> int:
        previous: int = device_module.current_device()
        if index >= 0:
            device_module.set_device(index)
        return previous

    def set_stream_by_id(stream_id: int, device_index: int, device_type: int) -> None:
        device_module.set_stream(torch.Stream(stream_id, device_index, device_type))

    def functions(*names: str, **others: Callable[..., Any]) -> dict[str, Any]:
        every = {name: getattr(device_module, name) for name in names} | others
        return {name: staticmethod(function) for name, function in every.items()}

    worker = functions("set_device", "current_device", "get_device_properties")
    members = worker | functions(
        *("device", "device_count", "is_available", "is_bf16_supported", "memory_allocated"),
        *("stream", "current_stream", "set_stream", "synchronize"),
        exchange_device=exchange_device,
        maybe_exchange_device=exchange_device,
        _set_stream_by_id=set_stream_by_id,
        get_compute_capability=lambda device=None: "",
    )
    members |= {"Stream": torch.Stream, "Event": torch.Event, "Worker": type("Worker", (), worker)}
    interface = type("PinionInterface", (DeviceInterface,), members)
    name = device_type()
    for device in (name, *(f"{name}:{index}" for index in range(_C.device_count()))):
        register_interface_for_device(device, interface)


def _save_from_any_device(filesystem: ModuleType) -> None:
    """A checkpoint save handles one device type and waits for one device, so copy others first."""
    loader = filesystem._OverlappingCpuLoader
    initialise = loader.__init__

    @functools.wraps(initialise)
    def initialise_for_any(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        resolve, watched = self.resolve_fun, self.stream.device

        def resolve_on_watched_device(item: Any) -> Any:
            tensor = resolve(item)
            return tensor if tensor.device == watched else tensor.cpu()

        self.resolve_fun = resolve_on_watched_device

    loader.__init__ = initialise_for_any
