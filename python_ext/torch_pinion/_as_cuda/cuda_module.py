"""Replaces the functions of `torch.cuda` with those of `torch.pinion`."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._device import module
from .names import NAME, for_the_program, translate, translating, true_type, wrap

# Libraries check the compute capability to decide whether to use bfloat16.
CAPABILITY = 8, 0

# PyTorch calls these before it uses CUDA itself, so it must still get the real results.
_QUESTIONS = ("is_available", "is_initialized", "device_count")


@dataclass(frozen=True)
class Properties:
    name: str
    total_memory: int
    major: int = CAPABILITY[0]
    minor: int = CAPABILITY[1]
    multi_processor_count: int = 1


def _properties(device: Any = None) -> Properties:
    return Properties(**vars(module.get_device_properties(device)))


def _event(
    enable_timing: bool = False, blocking: bool = False, *others: Any, **options: Any
) -> Any:
    if any([*others, *options.values()]):
        raise RuntimeError(
            "as_cuda() cannot stand in for events that other processes or graphs use"
        )
    return module.Event(enable_timing, blocking)


class _StandIn(type):
    """Metaclass of a factory class: `isinstance` checks the `torch.pinion` class of its name."""

    def __instancecheck__(cls, instance: object) -> bool:
        true = getattr(module, cls.__name__, None)
        return isinstance(true, type) and isinstance(instance, true)


def _like(original: Any, function: Any) -> Any:
    """If `original` is a class, so is its replacement, for annotations and `isinstance`."""
    call = translating(function)
    if not isinstance(original, type):
        return call
    return _StandIn(
        original.__name__, (), {"__new__": lambda _, *args, **kwargs: call(*args, **kwargs)}
    )


def _device_of(tensor: Tensor) -> Any:
    return module.device(tensor.device if true_type(tensor.device) == NAME else -1)


def _set_device(device: Any) -> None:
    if not isinstance(device, int) or device >= 0:
        module.set_device(translate(device))


def _summary(device: Any = None, abbreviated: bool = False) -> str:
    return "\n".join(f"{name}: {value}" for name, value in module.memory_stats(device).items())


def _nothing(*_: Any, **__: Any) -> None:
    pass


def install() -> None:
    own: dict[str, Any] = {name: getattr(module, name) for name in module.__all__}
    own |= {
        "get_device_properties": _properties,
        "get_device_capability": lambda device=None: CAPABILITY,
        "is_tf32_supported": lambda: False,
        "is_current_stream_capturing": lambda: False,
        "can_device_access_peer": lambda device, peer_device: False,
        "device_of": _device_of,
        "set_device": _set_device,
        "Event": _event,
        "StreamContext": module.stream,
        "memory_summary": _summary,
        "reset_max_memory_allocated": module.reset_peak_memory_stats,
        "reset_max_memory_cached": module.reset_peak_memory_stats,
        "memory_cached": module.memory_reserved,
        "max_memory_cached": module.max_memory_reserved,
        "_sleep": module._sleep,
        "ipc_collect": _nothing,
        "set_per_process_memory_fraction": _nothing,
    }
    homes = torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.streams, torch.cuda.graphs
    for name, function in own.items():
        owners = [home for home in homes if hasattr(home, name)] or [torch.cuda]
        if name in _QUESTIONS:
            wrap(name, for_the_program(function), torch.cuda)
        else:
            wrap(name, functools.partial(_like, function=function), *owners)
    torch.cuda.default_generators = tuple(map(_C.generator, range(module.device_count())))  # type: ignore[assignment]
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        wrap(name, lambda _: _nothing, torch.cuda.nvtx)
    wrap("_cuda_clearCublasWorkspaces", lambda _: _nothing, torch._C)  # Lightning calls it
