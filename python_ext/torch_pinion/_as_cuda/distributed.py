"""The `nccl` backend, for which Gloo stands in."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .names import NAME, for_the_program, translating, wrap

# By name, whether each group stands in for one of NCCL.
_is_nccl: dict[str, bool] = {}


def _over_gloo(function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)
    starts = function.__name__ == "init_process_group"

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        backend = bound.arguments.get("backend")
        is_nccl = any(name in str(backend).lower() for name in ("nccl", "cuda"))
        if is_nccl or (starts and not backend):
            is_nccl, backend = True, "gloo"
            bound.arguments.pop("pg_options", None)
        bound.arguments["backend"] = backend
        bound.arguments.pop("device_id", None)
        result = function(*bound.args, **bound.kwargs)
        world: Any = dist.group.WORLD
        if isinstance(group := world if starts else result, dist.ProcessGroup):
            _is_nccl[group.group_name] = (
                is_nccl if backend else _is_nccl.get(world.group_name, False)
            )
        return result

    return call


def _on_the_device(barrier: Callable[..., Any]) -> Callable[..., Any]:
    """NCCL's barrier makes the host wait for the current stream, and Gloo's does not."""

    def call(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        if "opts" in kwargs and _is_nccl.get(group.group_name):
            kwargs["opts"].device = torch.device(NAME, torch.accelerator.current_device_index())
        return barrier(group, *args, **kwargs)

    return call


def install() -> None:
    if not dist.is_available():
        return
    for name in ("init_process_group", "new_group"):
        wrap(name, _over_gloo, dist.distributed_c10d, dist, dist.device_mesh)
    wrap("barrier", _on_the_device, dist.ProcessGroup)
    wrap("is_nccl_available", for_the_program(lambda: True), dist)
    wrap("init_device_mesh", translating, dist.device_mesh, dist)
    wrap("__init__", translating, dist.device_mesh.DeviceMesh)
