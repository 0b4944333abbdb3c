"""Pinned memory. None of this needs `register()`."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor, UntypedStorage

from .. import _C, _compat
from .storages import pin_all, unpin_all


class _Table(Protocol):
    def _parts(self) -> list[Tensor]: ...


T = TypeVar("T", bound=Tensor | _Table)


def pinned_empty(size: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Returns an uninitialised CPU tensor from the pinned pool."""
    return _C.pinned_empty(size if isinstance(size, Sequence) else [size], dtype)


def pin_(tensor: T) -> T:
    """Pins a CPU tensor's whole storage, or all of a table, where it is, and returns it.

    The address stays the same, and shared memory stays shared. The pin ends with `unpin_`, or when
    the memory is freed or moved.
    """
    _apply("pin_", pin_all, tensor)
    return tensor


def unpin_(tensor: T) -> T:
    """Undoes `pin_`, once pending copies have finished, and returns the tensor."""
    _apply("unpin_", unpin_all, tensor)
    return tensor


def is_pinned(tensor: Tensor | _Table) -> bool:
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


def _apply(
    call: str, action: Callable[[list[UntypedStorage]], None], whole: Tensor | _Table
) -> None:
    """Runs `action` on the storages. A map stays locked, so that it cannot replace them."""
    locked = getattr(whole, "_locked", lambda run: run())
    locked(lambda: action(_storages(call, whole)))


def _parts(call: str, whole: Tensor | _Table) -> list[Tensor]:
    if hasattr(whole, "_parts"):
        return whole._parts()
    if not isinstance(whole, Tensor):
        raise TypeError(f"{call}: expected a tensor or a table, not {type(whole).__name__}")
    return [whole]


def _is_dense_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and _compat.has_own_memory(tensor)


def _storages(call: str, whole: Tensor | _Table) -> list[UntypedStorage]:
    parts = _parts(call, whole)
    for part in parts:
        if not _is_dense_cpu(part):
            raise ValueError(
                f"{call}: needs a dense CPU tensor with memory of its own, not a "
                f"{type(part).__name__} on {part.device} with layout {part.layout}"
            )
    return [part.untyped_storage() for part in parts]
