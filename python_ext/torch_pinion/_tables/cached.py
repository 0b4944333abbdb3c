"""`CachedHashTensor`: the Python wrapper of ops/cache/cache.h."""

import operator
import threading
from typing import Any

import torch
from torch import Tensor

from .. import _C, _compat
from .._keys.key_types import KeyArray
from .hash_tensor import HashTensor
from .table import Table, checked_device
from .values import Number, checked_default
from .writes import watched, write_count


class CachedHashTensor:
    """Keeps the most used rows of a host table on a device. Results equal the table's exactly.

    Keys may be on the CPU or on the device. Results are on the device, and have no gradients. Any
    method may be called from several threads at once, and on any stream.

    Args:
        table: A `HashTensor` on the CPU, in RAM or from `load_file`. It may be quantised.
        device: Where the cached rows and the results are.
        max_rows: The number of rows that the cache holds.
    """

    def __init__(self, table: HashTensor, device: torch.device | str | int, max_rows: int) -> None:
        if not isinstance(table, HashTensor) or table._stored is None:
            raise TypeError("CachedHashTensor: the table must be a HashTensor with values")
        self._source = table
        self._device = torch.empty(0, device=checked_device(device)).device
        self._max_rows = operator.index(max_rows)
        self._lock = threading.RLock()  # guards the next three
        self._stored: Tensor | None = None
        self._writes = 0
        self._core: _C.Cache
        self._current()

    def _current(self) -> tuple[_C.Cache, Table]:
        """The cache and the table. Resets the cache if the values were replaced or written to."""
        source = self._source
        with self._lock:
            if (stored := source._stored) is not self._stored or stored is None:
                if stored is None or stored.is_conj() or stored.is_neg():
                    raise ValueError(
                        "CachedHashTensor: the table must store its values as they are"
                    )
                self._core = _C.Cache(
                    source._table.native,
                    source._as_stored.native,
                    self._device,
                    min(self._max_rows, 2**62),
                )
                self._stored = source._stored = watched(stored)
            elif write_count(source) != self._writes:
                self._core.invalidate()
            self._writes = write_count(source)
            return self._core, source._table

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def dtype(self) -> torch.dtype:
        return self._source.dtype

    @property
    def shape(self) -> torch.Size:
        return self._source.shape

    def keys(self) -> KeyArray:
        return self._source.keys()

    def __len__(self) -> int:
        return len(self._source)

    def __contains__(self, key: Any) -> bool:
        return _on_host(key) in self._source

    def __repr__(self) -> str:
        return (
            f"CachedHashTensor(size={tuple(self.shape)}, dtype={self.dtype}, "
            f"device='{self.device}', max_rows={self._max_rows})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self._device, self._max_rows)

    __iter__ = None  # or Python would look up 0, 1, 2 and so on for ever

    @_compat.never_traced
    def get(self, keys: Any, default: Number | None = None) -> Tensor:
        """Returns the keys' rows, as `HashTensor.get` does."""
        if self._source.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                "a CachedHashTensor gives no gradients, but its table requires them. Cache "
                "table.detach(), or use torch.no_grad()"
            )
        fill = None
        if default is not None:
            number = checked_default(default, self.dtype)
            fill = torch.scalar_tensor(number, dtype=self.dtype, device="cpu")
        core, table = self._current()
        try:
            return core.get(table.query(_on_host(keys)).native_query, fill)
        except IndexError as error:  # C++ has no KeyError to raise
            raise KeyError(str(error)) from None

    def __getitem__(self, keys: Any) -> Tensor:
        return self.get(_only_keys(keys))

    @_compat.never_traced
    def prefetch(self, keys: Any) -> None:
        """Starts copying the rows that a lookup of these keys would miss, on a side stream."""
        core, table = self._current()
        core.prefetch(table.query(_on_host(keys)).native_query)

    @_compat.never_traced
    def __setitem__(self, keys: Any, rows: Any) -> None:
        """Writes to the table, and drops the cache's copies of those rows."""
        keys = _on_host(_only_keys(keys))
        with self._lock, torch.no_grad():
            core, _ = self._current()
            positions = self._source.find(keys)
            self._source[keys] = _on_host(rows)
            core.invalidate(positions)
            self._writes = write_count(self._source)

    def invalidate(self) -> None:
        """Drops all cached rows. Call it after a write to the table that bypassed the cache."""
        self._current()[0].invalidate()

    def stats(self) -> dict[str, int]:
        """Returns `hits` and `misses`, of known keys, and `rows_copied` and `bytes_copied`."""
        return self._current()[0].stats()


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value


def _only_keys(index: Any) -> Any:
    if isinstance(index, tuple | slice) or index is None or index is ...:
        raise TypeError("a CachedHashTensor takes only keys as its index; index the result instead")
    return index
