"""The private API of `torch.distributed`, DDP, `GradScaler` and clipping."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import distributed_c10d as c10d


def private_group(like: dist.ProcessGroup, backend: str) -> dist.ProcessGroup:
    """A new group with the same ranks and timeout, which only those ranks make.

    It gets a special name: PyTorch's is a count of groups, which the other ranks would not advance.
    And it is not split from the default group's communicator, which all ranks would have to join.
    """
    ranks = dist.get_process_group_ranks(like)
    prefix = f"pinion-{hashlib.blake2b(str(ranks).encode(), digest_size=8).hexdigest()}-"
    name = prefix + str(sum(each.startswith(prefix) for each in c10d._world.pg_names.values()))
    options = cast(Any, like._get_backend(like._device_types[0])).options
    world = cast(dist.ProcessGroup, dist.group.WORLD)
    usual = c10d._process_group_name, world.bound_device_id
    c10d._process_group_name = cast(Any, lambda *_, **__: name)
    world.bound_device_id = None
    try:
        group = dist.new_group(ranks, options._timeout, backend, use_local_synchronization=True)
    finally:
        c10d._process_group_name, world.bound_device_id = usual
    return cast(dist.ProcessGroup, group)


def hide_from_ddp(model: nn.Module, names: list[str]) -> None:
    known = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    # DDP puts a dot before the names of the root's own parameters, in some places.
    names = [*known, *names, *(f".{name}" for name in names if "." not in name)]
    hide: Any = nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model
    hide(model, list(dict.fromkeys(names)))


def after_unscaling(action: Callable[[torch.optim.Optimizer, list[Tensor]], None]) -> None:
    """The action gets the flags that make a `GradScaler` skip the step, and may set them."""
    unscale = torch.GradScaler._unscale_grads_

    @functools.wraps(unscale)
    def unscale_and_act(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        flags = unscale(scaler, optimizer, *args, **kwargs)
        action(optimizer, list(flags.values()))
        return flags

    torch.GradScaler._unscale_grads_ = unscale_and_act  # type: ignore[method-assign, assignment]


def wrap_clipping(total_norm: Callable[..., Tensor], clip: Callable[..., None]) -> None:
    """Each gets the function that it replaces, and then that function's arguments.

    They go inside PyTorch's decorator, so that names which were imported earlier reach them too.
    """
    module: Any = nn.utils.clip_grad
    for usual, own in ((module._get_total_norm, total_norm), (module._clip_grads_with_norm_, clip)):
        (cell,) = usual.__closure__
        cell.cell_contents = functools.partial(own, cell.cell_contents)
