"""Pinned memory. None of this needs `register()`."""

import os
import warnings
import weakref
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, UntypedStorage

from .. import _C, _compat
from .._tables.hash_map import HashMap
from .._tables.hash_tensor import HashTensor

T = TypeVar("T", bound=Tensor | HashMap)

# PyTorch knows shared memory by its deleter, so a pin cannot take that one's place. It is kept on
# the storage's Python object instead, which lives exactly as long as the storage.
_SHARED_PIN = "_pinion_pin"

# Private memory that CUDA has pinned in place. Linux cannot share such pages with a child.
_copied_by_fork: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
_HARMLESS_FORK_BYTES = 64 << 20


def pinned_empty(size: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Returns an uninitialised CPU tensor from the pinned pool."""
    return _C.pinned_empty(size if isinstance(size, Sequence) else [size], dtype)


def pin_(tensor: T) -> T:
    """Pins a CPU tensor's whole storage, or all of a table, where it is, and returns it.

    The address stays the same, and shared memory stays shared. The pin ends with `unpin_`, or when
    the memory is freed or moved.
    """
    storages = [s for s in _storages("pin_", tensor) if not hasattr(s, _SHARED_PIN)]
    were_pinned = [_C.is_pinned_storage(storage) for storage in storages]
    try:
        for storage in storages:
            if storage.is_shared() and storage.nbytes() > 0:
                setattr(storage, _SHARED_PIN, _C.hold_pinned(storage))
            else:
                _C.pin_storage(storage)
    except BaseException:
        for storage, was_pinned in zip(storages, were_pinned, strict=True):
            if not was_pinned:
                _unpin(storage)
        raise
    if storages and _C.pins_with_cuda():
        pinned_here = (s for s, was in zip(storages, were_pinned, strict=True) if not was)
        _copied_by_fork.update(s for s in pinned_here if not s.is_shared())
    return tensor


def unpin_(tensor: T) -> T:
    """Undoes `pin_`, once pending copies have finished, and returns the tensor."""
    for storage in _storages("unpin_", tensor):
        _unpin(storage)
    return tensor


def is_pinned(tensor: Tensor | HashMap) -> bool:
    """Like `tensor.is_pinned()`, but also knows Pinion's pinned memory before `register()`."""
    return all(
        part.is_pinned() or (_is_dense_cpu(part) and _C.is_pinned_storage(part.untyped_storage()))
        for part in _parts("is_pinned", tensor)
    )


def pinned_stats() -> dict[str, int]:
    """Returns the sizes of all pinned memory in bytes, from the pool or pinned in place.

    `requested_bytes` is what live tensors asked for, `reserved_bytes` what is held for that or
    cached, and `locked_bytes` the part of that which is locked in RAM. The first two also have a
    `peak_` form.
    """
    return _C.pinned_stats()


def trim_pinned() -> None:
    """Waits for copies from freed tensors, and returns idle pinned memory to the system."""
    _C.trim_pinned()


def _unpin(storage: UntypedStorage) -> None:
    vars(storage).pop(_SHARED_PIN, None)
    _C.unpin_storage(storage)
    _copied_by_fork.discard(storage)


def _warn_before_fork() -> None:
    size = sum(storage.nbytes() for storage in _copied_by_fork if _C.is_pinned_storage(storage))
    if size > _HARMLESS_FORK_BYTES:
        warnings.warn(
            f"each forked worker gets its own copy of the {size >> 20} MiB that pin_() has pinned "
            "for the GPU. Call share_memory_() before pin_(), and they all read one copy",
            stacklevel=2,
        )


os.register_at_fork(before=_warn_before_fork)


def _parts(call: str, whole: Tensor | HashMap) -> list[Tensor]:
    if isinstance(whole, HashTensor | HashMap):
        return whole._parts()
    if not isinstance(whole, Tensor):
        raise TypeError(f"{call}: expected a tensor or a table, not {type(whole).__name__}")
    return [whole]


def _is_dense_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and _compat.has_own_memory(tensor)


def _storages(call: str, whole: Tensor | HashMap) -> list[UntypedStorage]:
    parts = _parts(call, whole)
    for part in parts:
        if not _is_dense_cpu(part):
            raise ValueError(
                f"{call}: needs a dense CPU tensor with memory of its own, not a "
                f"{type(part).__name__} on {part.device} with layout {part.layout}"
            )
    return [part.untyped_storage() for part in parts]
