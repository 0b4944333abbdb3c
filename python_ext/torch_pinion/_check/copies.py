"""Copies of a call's arguments, on another device or in another layout."""

from typing import Any

import torch
from torch import Tensor

from .. import _compat

CPU = torch.device("cpu")


def copy_to(tree: Any, device: torch.device) -> Any:
    """A copy on `device` with the same strides, offsets and shared storages."""
    storages: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
    tensors: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if id(tensor) not in tensors:
            tensors[id(tensor)] = copy_data(tensor.detach()).requires_grad_(tensor.requires_grad)
        return tensors[id(tensor)]

    def copy_data(tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided or tensor.is_conj():
            return tensor.to(device, copy=True)
        storage = tensor.untyped_storage()
        if id(storage) not in storages:
            whole = torch.empty(0, dtype=torch.uint8).set_(storage)
            storages[id(storage)] = storage, whole.to(device, copy=True).untyped_storage()
        return torch.empty(0, dtype=tensor.dtype, device=device).set_(
            storages[id(storage)][1], tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    return _compat.replace_tensors(Tensor, copy, tree)


def spread(tensor: Tensor) -> Tensor:
    """The same values, with an offset, gaps between them and the dimensions' order reversed."""
    wider = tensor.new_zeros(*reversed(tensor.shape), 2)
    return wider[..., 1].permute(tuple(reversed(range(tensor.dim())))).copy_(tensor)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _compat.leaves(tree) if isinstance(leaf, Tensor)]
