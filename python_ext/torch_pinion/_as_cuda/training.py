"""Autocast, `GradScaler`, saved tensors and forked random state."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.amp import autocast_mode

from .names import NAME, translating, translating_defaults, wrap


def _for_the_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """For autocast functions whose `device_type` is `cuda` if omitted: passes the device's."""
    inner = translating(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_named = "device_type" in kwargs or (args and isinstance(args[0], str))
        return inner(*args, **kwargs) if is_named else inner(NAME, *args, **kwargs)

    return call


def install() -> None:
    wrap("__init__", translating, torch.autocast)
    wrap("__init__", translating_defaults, torch.GradScaler)
    for name in ("custom_fwd", "custom_bwd", "is_autocast_available"):
        wrap(name, translating, autocast_mode, torch.amp)
    for name in (
        "is_autocast_enabled",
        "set_autocast_enabled",
        "get_autocast_dtype",
        "set_autocast_dtype",
    ):
        wrap(name, _for_the_device, torch)
    wrap("get_autocast_gpu_dtype", lambda _: lambda: torch.get_autocast_dtype(NAME), torch)
    wrap(
        "set_autocast_gpu_dtype",
        lambda _: lambda dtype: torch.set_autocast_dtype(NAME, dtype),
        torch,
    )
    wrap("__init__", translating_defaults, torch.autograd.graph.save_on_cpu)
    wrap("fork_rng", translating_defaults, torch.random)
