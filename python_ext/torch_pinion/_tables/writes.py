"""Counts the writes to a table's values, so that a cache can tell when its rows are stale.

A tensor's version does not show a write through an alias such as `.data`, and an inference tensor
has no version. So writes through any table are also counted for the storage.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import _compat

_counts: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()


def watched(values: Tensor) -> Tensor:
    """Starts counting. Returns the values, or for an inference tensor an alias with a version."""
    _counts.setdefault(values.untyped_storage(), 0)
    if not values.is_inference():
        return values
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=values.dtype, device=values.device)
        return alias.set_(
            values.untyped_storage(), values.storage_offset(), values.shape, values.stride()
        )


def count_write(values: Tensor) -> None:
    # Without this, a backward pass that saved the values would not detect the write.
    torch.autograd.graph.increment_version(values)
    if _counts and type(values) is Tensor and (storage := values.untyped_storage()) in _counts:
        _counts[storage] += 1


def write_count(table: Any) -> int:
    """Changes with each write to a `HashTensor` whose values are from `watched`.

    A view such as `table.T` has the table's version, and one of `as_tensor()` has the values'.
    """
    versions = _compat.write_count(table) + _compat.write_count(table._stored)
    return versions + _counts[table._stored.untyped_storage()]
