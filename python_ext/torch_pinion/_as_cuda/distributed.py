"""The `nccl` backend. PyTorch makes its groups as usual, but each gets Gloo in place of NCCL.

The device's collectives, in ops/aten/nccl.cpp, then refuse and run what NCCL does.
"""

import datetime
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from .names import NAME, asked_by_program, translate, translating, wrap


class _Options(SimpleNamespace):
    """`ProcessGroupNCCL.Options`, for a PyTorch that is built without NCCL."""

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream = is_high_priority_stream
        self.config = SimpleNamespace()
        self._timeout = datetime.timedelta(minutes=10)


def _replace_the_backend(c10d: Any) -> None:
    real = getattr(c10d, "ProcessGroupNCCL", None)

    class ProcessGroupNCCL(dist.ProcessGroupGloo):
        Options: Any = getattr(real, "Options", _Options)
        NCCLConfig = getattr(real, "NCCLConfig", SimpleNamespace)

        def __init__(self, store: Any, rank: int, size: int, options: Any) -> None:
            super().__init__(store, rank, size, options._timeout)
            self.options.global_ranks_in_group = options.global_ranks_in_group
            self.options.group_name = options.group_name

    c10d.ProcessGroupNCCL = vars(dist)["ProcessGroupNCCL"] = ProcessGroupNCCL
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = c10d.default_pg_nccl_timeout or _Options()._timeout
    c10d._get_split_source = lambda *_: None  # Gloo's new groups need no parent
    c10d.Backend.default_device_backend_map[NAME] = "nccl"
    if real is None:  # PyTorch logs the version with each call that it times
        wrap("version", lambda _: lambda: (2, 28, 0), torch.cuda.nccl)
    # A newer PyTorch has several implementations. Only this function makes a `ProcessGroupNCCL`.
    if usual := getattr(c10d, "_create_nccl_process_group", None):

        def create(group: Any, options: Any) -> Any:
            if options is not None:
                options._timeout = group.timeout  # or it warns, as the default one does not
            return usual(group, options)

        for name in ("nccl", "nccl2", "nccl-lazy", "nccl-legacy"):
            c10d.Backend.register_backend(
                name, create, True, ["cuda"], _backend_type=dist.ProcessGroup.BackendType.NCCL
            )


def _for_the_device(backends: dict[str, str]) -> dict[str, str]:
    return {translate(device): backend for device, backend in backends.items()}


def _configuring_the_device(initialise: Callable[..., None]) -> Callable[..., None]:
    def call(config: Any, backend: str) -> None:
        initialise(config, backend)
        if not asked_by_program():
            backends = config.device_backend_map = _for_the_device(config.device_backend_map)
            if backends.get(NAME) == "gloo":  # the device's collectives go through the CPU's
                backends.setdefault("cpu", "gloo")

    return call


def _saying_cuda(get_config: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(get_config)
    def call(*args: Any, **kwargs: Any) -> str:
        config = get_config(*args, **kwargs)
        return config.replace(f"{NAME}:", "cuda:") if asked_by_program() else config

    return call


def _on_the_device(barrier: Callable[..., Any]) -> Callable[..., Any]:
    """Without a device in its options, the barrier of an `nccl` group would start CUDA."""

    def call(group: dist.ProcessGroup, opts: Any = None, timeout: Any = None) -> Any:
        if opts is None or isinstance(opts, datetime.timedelta):
            opts, timeout = dist.distributed_c10d.BarrierOptions(), timeout or opts
            opts.timeout = timeout or opts.timeout
        if opts.device is None and group.name() == "nccl":
            opts.device = torch.device(NAME)
        return barrier(group, opts=opts)

    return call


def _with_new_backends(split: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's own split can crash on a group with two instances of Gloo."""
    prefixed = vars(dist)["PrefixStore"]

    def call(parent: Any, ranks: list[int], **options: Any) -> Any:
        if parent.name() != "nccl":
            return split(parent, ranks, **options)
        if parent.rank() not in ranks:
            return None
        name, place = options["group_name"], (ranks.index(parent.rank()), len(ranks))
        store = prefixed(f"{name}/", parent.get_group_store())
        group: Any = dist.ProcessGroup(store, *place)
        for device in sorted(options.get("device_types") or parent._device_types, key=str):
            kind = group.NCCL if device.type == NAME else group.GLOO
            own = prefixed(f"{device}/", store)
            gloo = dist.ProcessGroupGloo(own, *place, options["timeout"])
            group._register_backend(device, kind, gloo)
            if kind == group.NCCL or group.name() != "nccl":
                group._set_default_backend(kind)
        group._set_group_name(name)
        group._set_group_desc(options.get("group_desc") or "")
        return group

    return call


def _unless_nccl(start_coalescing: Callable[..., None]) -> Callable[..., None]:
    def call(group: dist.ProcessGroup, device: torch.device) -> None:
        if group.name() == "nccl":
            raise RuntimeError(
                "as_cuda() cannot stand in for _coalescing_manager with a device. Leave that out, "
                "or use batch_isend_irecv"
            )
        start_coalescing(group, device)

    return call


def install() -> None:
    if not dist.is_available():
        return
    c10d = dist.distributed_c10d
    _replace_the_backend(c10d)
    wrap("__init__", _configuring_the_device, c10d.BackendConfig)
    wrap("_parse_backend_string", lambda f: lambda *a, **k: _for_the_device(f(*a, **k)), c10d)
    wrap("get_backend_config", _saying_cuda, c10d, dist)
    wrap("barrier", _on_the_device, dist.ProcessGroup)
    wrap("split_group", _with_new_backends, dist.ProcessGroup)
    if not hasattr(options := vars(dist.ProcessGroupGloo)["_Options"], "__deepcopy__"):
        options.__deepcopy__ = lambda *_: None  # an older split_group() copies the parent's
    wrap("_start_coalescing", _unless_nccl, dist.ProcessGroup)
    wrap("init_device_mesh", translating, dist.device_mesh, dist)
    wrap("__init__", translating, dist.device_mesh.DeviceMesh)
