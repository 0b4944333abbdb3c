"""The `nccl` backend, for which Gloo stands in."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .names import for_the_program, translating, wrap


def _over_gloo(function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)
    default = "gloo" if function.__name__ == "init_process_group" else None

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        backend = bound.arguments.get("backend") or default
        if any(name in str(backend).lower() for name in ("nccl", "cuda")):
            backend = "gloo"
            bound.arguments.pop("pg_options", None)
        bound.arguments["backend"] = backend
        bound.arguments.pop("device_id", None)
        return function(*bound.args, **bound.kwargs)

    return call


def install() -> None:
    if not dist.is_available():
        return
    for name in ("init_process_group", "new_group"):
        wrap(name, _over_gloo, dist.distributed_c10d, dist, dist.device_mesh)
    wrap("is_nccl_available", for_the_program(lambda: True), dist)
    wrap("init_device_mesh", translating, dist.device_mesh, dist)
    wrap("__init__", translating, dist.device_mesh.DeviceMesh)
