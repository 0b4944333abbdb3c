"""The pinned pool."""

from . import _C


def pinned_stats() -> dict[str, int]:
    """Returns the pinned pool's sizes in bytes.

    `requested_bytes` is what live tensors asked for, `reserved_bytes` what the pool holds, and
    `locked_bytes` the part of that which is locked in RAM. The first two also have a `peak_` form.
    """
    return _C.pinned_stats()
