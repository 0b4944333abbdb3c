"""`torch.nn.parallel.comm` for the device. PyTorch's own functions exist only for CUDA."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import comm

from .. import _compat
from .._compat.accelerator import device_index
from . import module as device_module


def install() -> None:
    for ours in (broadcast, broadcast_coalesced, scatter, gather):
        setattr(comm, ours.__name__, _unless_on_cuda(ours, getattr(comm, ours.__name__)))


def _unless_on_cuda(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves = _compat.leaves((args, kwargs))
        on_cuda = any(isinstance(leaf, Tensor) and leaf.is_cuda for leaf in leaves)
        return (theirs if on_cuda or kwargs.get("out") is not None else ours)(*args, **kwargs)

    return call


def _device(device: Any) -> torch.device:
    index = device_index(device)
    return torch.device("cpu") if index < 0 else torch.device(_compat.device_type(), index)


def _as_real(tensor: Tensor) -> Tensor:
    """PyTorch's callers of `comm` expect real views, and convert them back to complex."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def broadcast(tensor: Tensor, devices: Sequence[Any], *, out: None = None) -> list[Tensor]:
    return [_as_real(tensor).to(_device(device)) for device in devices]


def broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[Any], buffer_size: int = 0
) -> list[list[Tensor]]:
    return [[_as_real(tensor).to(_device(device)) for tensor in tensors] for device in devices]


def scatter(
    tensor: Tensor,
    devices: Sequence[Any],
    chunk_sizes: Sequence[int] | None = None,
    dim: int = 0,
    streams: Sequence[torch.Stream | None] | None = None,
    *,
    out: None = None,
) -> tuple[Tensor, ...]:
    whole = _as_real(tensor)
    chunks = (
        whole.chunk(len(devices), dim) if chunk_sizes is None else whole.split(chunk_sizes, dim)
    )
    results = []
    for position, chunk in enumerate(chunks):  # a small batch has fewer chunks than devices
        with device_module.stream(streams[position] if streams else None):
            results.append(chunk.to(_device(devices[position]), non_blocking=True))
    return tuple(results)


def gather(
    tensors: Sequence[Tensor], dim: int = 0, destination: Any = None, *, out: None = None
) -> Tensor:
    return torch.cat([_as_real(tensor).to(_device(destination)) for tensor in tensors], dim)
