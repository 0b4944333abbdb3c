"""Pins storages where they are, and moves them to shared memory."""

import os
import warnings
import weakref

from torch import UntypedStorage

from .. import _C, _compat

# PyTorch recognises shared memory by its deleter, so pinning cannot replace the deleter. The pin is
# this attribute of the storage's Python object, which lives exactly as long as the storage.
_SHARED_PIN = "_pinion_pin"

# Private memory that CUDA has pinned in place. Linux cannot share such pages with a child.
_copied_by_fork: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
_HARMLESS_FORK_BYTES = 64 << 20


def pin_all(storages: list[UntypedStorage]) -> None:
    """If pinning one storage fails, unpins those that this call has pinned."""
    storages = [storage for storage in storages if not hasattr(storage, _SHARED_PIN)]
    fresh = [storage for storage in storages if not _C.is_pinned_storage(storage)]
    try:
        for storage in storages:
            if storage.is_shared() and storage.nbytes() > 0:
                setattr(storage, _SHARED_PIN, _C.hold_pinned(storage))
            else:
                _C.pin_storage(storage)
    except BaseException:
        unpin_all(fresh)
        raise
    if storages and _C.pins_with_cuda():
        _copied_by_fork.update(storage for storage in fresh if not storage.is_shared())


def unpin_all(storages: list[UntypedStorage]) -> None:
    for storage in storages:
        vars(storage).pop(_SHARED_PIN, None)
        _C.unpin_storage(storage)
        _copied_by_fork.discard(storage)


def share(storage: UntypedStorage) -> None:
    """Like `share_memory_()`, but safe during lookups, and pinned memory stays pinned."""
    if storage.device.type == "cpu" and not storage.is_shared():
        pinned = storage.nbytes() > 0 and _C.is_pinned_storage(storage)
        _C.move_storage(storage, _compat.new_shared_storage(storage.nbytes()))
        _copied_by_fork.discard(storage)
        pin_all([storage] if pinned else [])


def _warn_before_fork() -> None:
    size = sum(storage.nbytes() for storage in _copied_by_fork if _C.is_pinned_storage(storage))
    if size > _HARMLESS_FORK_BYTES:
        warnings.warn(
            f"each forked worker gets its own copy of the {size >> 20} MiB that pin_() has pinned "
            "for the GPU. Call share_memory_() before pin_(), and they all read one copy",
            stacklevel=2,
        )


os.register_at_fork(before=_warn_before_fork)
