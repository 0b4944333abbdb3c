"""Makes Pinion the process's accelerator."""

import operator
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .. import _C, _compat
from .._compat import accelerator, decompositions
from . import data_parallel, dlpack, installed, lightning, module, sharing, transformers

_OPTIONS = ("devices", "device_memory_limit", "pinned_memory_limit", "strict_lock")

_lock = threading.Lock()
arguments: dict[str, Any] = {}  # so that another process can call `register` the same way
on_registered: list[Callable[[], None]] = []


def register(
    driver: str | os.PathLike[str] = "host",
    name: str | None = None,
    *,
    devices: int | None = None,
    device_memory_limit: int | None = None,
    pinned_memory_limit: int | None = None,
    strict_lock: bool = False,
    **driver_options: str | int | float | bool,
) -> None:
    """Registers the device and its module, `torch.pinion`. Call it before any `backward()`.

    A second call with the same arguments does nothing; with others it is an error. A call that
    fails changes nothing.

    Args:
        driver: The name of a built-in or installed driver, or the path of a driver library.
        name: The device's name. By default, the one already given to
            `torch.utils.rename_privateuse1_backend`, or else "pinion".
        devices: How many devices to use. By default the driver chooses.
        device_memory_limit: The most bytes that each device's pool may hold.
        pinned_memory_limit: The most bytes that the pinned pool may hold.
        strict_lock: Refuse pinned memory that cannot be locked in RAM, instead of warning once.
        driver_options: Options specific to the driver, passed to it as text.
    """
    if not isinstance(driver, str | os.PathLike):
        raise TypeError(f"register: driver must be a name or a path, not {driver!r}")
    if not isinstance(name, str | None):
        raise TypeError(f"register: name must be a string, not {name!r}")
    options = _C.Options(
        driver=installed.locate(driver) if isinstance(driver, str) else os.path.abspath(driver),
        devices=_count("devices", devices, bits=31),
        device_memory_limit=_count("device_memory_limit", device_memory_limit, bits=63),
        pinned_memory_limit=_count("pinned_memory_limit", pinned_memory_limit, bits=63),
        strict_lock=bool(strict_lock),
        driver_options={key: _as_text(value) for key, value in driver_options.items()},
    )

    with _lock:
        name = _C.choose_device_name(name)
        first_call = vars(torch).get(name) is not module
        if first_call and _compat.has_device_module(name):
            raise ValueError(f"register: cannot name the device '{name}': torch.{name} exists")
        already_named = _compat.device_type() == name
        cautions = _C.register_backend(options, name)
        if first_call:
            if not already_named:
                torch.utils.rename_privateuse1_backend(name)
            _compat.register_device_module(name, module)
            _generate_methods(name)
            accelerator.install(module)
            data_parallel.install()
            dlpack.install()
            lightning.install()
            transformers.install()
            sharing.install()
            if _C.listed_operators():
                _C.set_decompositions(decompositions.names(), decompositions.decompose)
            arguments.update(options.driver_options, driver=options.driver, name=name)
            arguments.update({each: getattr(options, each) for each in _OPTIONS})
            if _C.runs_on_cuda():  # or torch.cuda would neither report nor release its memory
                torch.cuda.init()
            for action in on_registered:
                action()
    for caution in cautions:
        warnings.warn(caution, stacklevel=2)


def _generate_methods(name: str) -> None:
    """Adds `Tensor.pinion()` and the like, skipping existing ones, which PyTorch would reject."""
    torch.utils.generate_methods_for_privateuse1_backend(
        for_tensor=not hasattr(torch.Tensor, name),
        for_module=not hasattr(torch.nn.Module, name),
        for_packed_sequence=not hasattr(torch.nn.utils.rnn.PackedSequence, name),
        for_storage=not hasattr(torch.UntypedStorage, name),
    )


def register_from_environment() -> None:
    if driver := os.environ.get("PINION_DRIVER"):
        try:
            register(driver)
        except (RuntimeError, ValueError) as error:
            raise ImportError(f"PINION_DRIVER={driver}: {error}") from None


def fallback_counts(*, bytes: bool = False) -> dict[str, int]:
    """Returns, by operator name, the calls that had to copy their tensors to the host and back.

    With `bytes`, it returns the bytes that those calls copied, in both directions.
    """
    return _C.fallback_counts(bool(bytes))


def _count(option: str, value: Any, bits: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"register: {option} must be an integer, not {value!r}")
    number = operator.index(value)
    if not 0 <= number < 1 << bits:
        raise ValueError(f"register: {option} must be from 0 to 2**{bits} - 1, not {number}")
    return number


def _as_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
