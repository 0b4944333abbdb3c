"""`torch.pinion`: the counterpart of `torch.cuda`. Reach it through `torch`, after `register()`."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _C, _compat
from .syncs import get_sync_debug_mode, set_sync_debug_mode

__all__ = [
    "Event",
    "Stream",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "get_sync_debug_mode",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "set_sync_debug_mode",
    "stream",
    "synchronize",
]

_Device = torch.device | str | int | None

# Without this, torch.utils.checkpoint silently leaves the device's random state unsaved.
_initialized = True


def _index(device: _Device) -> int:
    if isinstance(device, str | torch.device):
        device = torch.device(device)
        if device.type != _compat.device_type():
            raise ValueError(f"expected a {_compat.device_type()} device, but got {device}")
        device = device.index
    if device is None:
        return current_device()
    if not 0 <= device < device_count():
        raise ValueError(
            f"there is no device {_compat.device_type()}:{device}: "
            f"{device_count()} device(s) are registered, numbered from 0"
        )
    return device


def _resolve(device: _Device) -> torch.device:
    return torch.device(_compat.device_type(), _index(device))


# Devices


@_compat.run_while_tracing
def is_available() -> bool:
    """False in a forked child, which cannot use the device."""
    return not _C.in_forked_child()


@_compat.run_while_tracing
def is_initialized() -> bool:
    return not _C.in_forked_child()


def init() -> None:
    """`register()` has done the work. In a forked child this is an error, as with CUDA."""
    get_device_name()


def _lazy_init() -> None:
    """There is nothing left to do after `register()`, but PyTorch must find this function.

    Without it, 2.11 never counts the device as initialised, and `synchronize()` does not wait.
    """


def _is_in_bad_fork() -> bool:
    """PyTorch asks this before it seeds the device."""
    return _C.in_forked_child()


@_compat.run_while_tracing
def device_count() -> int:
    return _C.device_count()


@_compat.run_while_tracing
def get_device_name(device: _Device = None) -> str:
    return _C.device_name(_index(device))


@dataclass(frozen=True)
class _DeviceProperties:
    name: str
    total_memory: int  # the most bytes that the pool may hold


@_compat.run_while_tracing
def get_device_properties(device: _Device = None) -> _DeviceProperties:
    return _DeviceProperties(get_device_name(device), mem_get_info(device)[1])


def current_device() -> int:
    return torch.accelerator.current_device_index()


def set_device(device: _Device) -> None:
    torch.accelerator.set_device_index(_index(device))


@contextmanager
def device(device: _Device) -> Iterator[None]:
    """Makes a device the current one inside a `with` block. None and -1 change nothing."""
    with torch.accelerator.device_index(_index(None if device == -1 else device)):
        yield


# Streams and events


class _OnThisDevice(type):
    """Metaclass of factories for `torch.Stream` and `Event`, whose methods reject subclasses."""

    def __instancecheck__(cls, instance: object) -> bool:
        base = torch.Stream if cls is Stream else torch.Event
        return isinstance(instance, base) and instance.device.type == _compat.device_type()


class Stream(metaclass=_OnThisDevice):
    """A `torch.Stream` on this device. `priority` is accepted and ignored."""

    def __new__(cls, device: _Device = None, priority: int = 0) -> Any:
        return torch.Stream(_resolve(device), priority=priority)


class Event(metaclass=_OnThisDevice):
    """A `torch.Event` on this device."""

    def __new__(cls, enable_timing: bool = False, blocking: bool = False) -> Any:
        device = torch.device(_compat.device_type())
        return torch.Event(device, enable_timing=enable_timing, blocking=blocking)


def current_stream(device: _Device = None) -> torch.Stream:
    return torch.accelerator.current_stream(_index(device))


def default_stream(device: _Device = None) -> torch.Stream:
    current = current_stream(device)
    return torch.Stream(0, current.device_index, current.device_type)


def set_stream(stream: torch.Stream) -> None:
    torch.accelerator.set_stream(stream)


@contextmanager
def stream(stream: torch.Stream | None) -> Iterator[None]:
    """Makes a stream the current one inside a `with` block. None changes nothing."""
    if stream is None:
        yield
        return
    with device(stream.device):
        previous = current_stream()
        set_stream(stream)
        try:
            yield
        finally:
            set_stream(previous)


def synchronize(device: _Device = None) -> None:
    """Waits for all of a device's streams."""
    torch.accelerator.synchronize(_index(device))


def _sleep(cycles: int) -> None:
    """Keeps the current stream busy, and not the host, for a nanosecond for each cycle."""
    stream = current_stream()
    _C.sleep_stream(stream.device_index, stream.stream_id, min(max(int(cycles), 0), 2**56))


# Memory


def memory_stats(device: _Device = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats(_index(device))


def memory_allocated(device: _Device = None) -> int:
    return torch.accelerator.memory_allocated(_index(device))


def max_memory_allocated(device: _Device = None) -> int:
    return torch.accelerator.max_memory_allocated(_index(device))


def memory_reserved(device: _Device = None) -> int:
    return torch.accelerator.memory_reserved(_index(device))


def max_memory_reserved(device: _Device = None) -> int:
    return torch.accelerator.max_memory_reserved(_index(device))


def mem_get_info(device: _Device = None) -> tuple[int, int]:
    """The bytes that the pool may still reserve, and the most that it may hold."""
    return torch.accelerator.get_memory_info(_index(device))


def reset_peak_memory_stats(device: _Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats(_index(device))


def reset_accumulated_memory_stats(device: _Device = None) -> None:
    torch.accelerator.reset_accumulated_memory_stats(_index(device))


def empty_cache() -> None:
    """Returns idle device memory to the driver."""
    torch.accelerator.empty_cache()


# Random numbers


def manual_seed(seed: int) -> None:
    _C.generator(current_device()).manual_seed(int(seed) % 2**64)


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        _C.generator(index).manual_seed(int(seed) % 2**64)


def seed() -> None:
    manual_seed(secrets.randbits(64))


def seed_all() -> None:
    manual_seed_all(secrets.randbits(64))


def initial_seed() -> int:
    return _C.generator(current_device()).initial_seed()


def get_rng_state(device: _Device = None) -> Tensor:
    return _C.generator(_index(device)).get_state()


def set_rng_state(new_state: Tensor, device: _Device = None) -> None:
    _C.generator(_index(device)).set_state(new_state.cpu().contiguous().view(torch.uint8))


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


# Autocast and the compiler


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def __getattr__(name: str) -> Any:
    """Provides the code generator classes that Inductor looks up when it starts."""
    if name in ("Scheduling", "PythonWrapperCodegen", "CppWrapperCodegen", "WrapperFxCodegen"):
        from .._compat.inductor import refusing_code_generator

        return refusing_code_generator()
    raise AttributeError(f"module 'torch.{_compat.device_type()}' has no attribute '{name}'")
