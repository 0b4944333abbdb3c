"""Autocast, `GradScaler`, saved tensors, forked random state and the profiler."""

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


def _with_cuda_by_default(init: Callable[..., None]) -> Callable[..., None]:
    kinds = torch.profiler.ProfilerActivity

    @functools.wraps(init)
    def call(self: Any, *, activities: Any = None, **options: Any) -> None:
        init(self, activities=activities or (kinds.CPU, kinds.CUDA), **options)

    return call


def _timing_operators(init: Callable[..., None]) -> Callable[..., None]:
    """No tracer sees the CPU's kernels, so each operator's own time counts as the GPU's."""

    @functools.wraps(init)
    def call(self: Any, *args: Any, **options: Any) -> None:
        is_cuda = options.pop("use_cuda", False) or options.get("use_device") == "cuda"
        init(self, *args, **options | ({"use_device": NAME, "use_cpu": True} if is_cuda else {}))
        if is_cuda:
            self.profiler_kind = torch._C._profiler.ProfilerState.KINETO_PRIVATEUSE1_FALLBACK
            self.kineto_activities = {torch.profiler.ProfilerActivity.CPU}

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
    wrap("__init__", _with_cuda_by_default, torch.profiler.profile)
    wrap("__init__", _timing_operators, torch.autograd.profiler.profile)
