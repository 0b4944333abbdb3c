"""`HashMap`: keys to rows, growing."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .. import _C, _compat
from .._keys.encoding import as_keys, trace_keys
from .._keys.key_types import Encoded, KeyArray
from .table import Table, checked_device

T = TypeVar("T")

_insert = torch.ops.pinion.hash_insert.default
_erase = torch.ops.pinion.hash_erase.default

_REQUIRED: Any = object()


class HashMap:
    """Maps keys to rows, numbered in the order of insertion, as a `dict` would.

    Keys are numbers, strings, bytes, UUIDs or timestamps, all of one kind. A query has any shape,
    and may lie on the CPU wherever the map is. Any method may be called from several threads at
    once, and one that raises has changed nothing.

    Args:
        keys: Distinct keys, in a tensor, an array or a sequence. The map keeps its own copy.
        dtype: The type in which every key must fit. By default the keys' own, widened when a
            later key needs it.
        device: Where the map lives. By default, where the keys are.
        capacity: As for `reserve`.
    """

    # Replaced whole when the map grows, so a lookup that has read it needs no lock.
    _table: Table
    _reserved: int
    # The process that may change the table while it is in shared memory.
    _owner: int | None = None

    def __init__(
        self,
        keys: Any = None,
        *,
        dtype: Any = None,
        device: torch.device | str | int | None = None,
        capacity: int | None = None,
    ) -> None:
        self._reserved = 0 if capacity is None else _checked_size(capacity)
        encoded, key_type = as_keys([] if keys is None else keys, dtype)
        if device is None:
            device = keys.device if isinstance(keys, Tensor) else torch.empty(0).device
        self._set_table(
            Table.build(
                encoded, key_type.kind, checked_device(device), self._reserved, dtype is not None
            )
        )

    @classmethod
    def _of(cls, table: Table, reserved: int) -> HashMap:
        result = object.__new__(cls)
        result._reserved = reserved
        result._set_table(table)
        return result

    @property
    def dtype(self) -> Any:
        """A `torch.dtype` for numbers, a NumPy dtype for times, or `str`, `bytes` or `UUID`."""
        return self._table.key_type.name

    @property
    def device(self) -> torch.device:
        return self._table.device

    @property
    def nbytes(self) -> int:
        """The size of the table, keys and spare room included."""
        return sum(part.nbytes for part in self._parts())

    # Lookups

    def find(self, query: Any) -> Tensor:
        """Returns int64 rows in the query's shape, with -1 for a missing key."""
        table = self._table
        return table.find(table.query(query))

    def contains(self, query: Any) -> Tensor:
        """Returns a bool mask in the query's shape."""
        return self.find(query) >= 0

    def get(self, key: Any, default: T | None = None) -> int | T | None:
        """Returns one key's row, or `default`."""
        row = self._table.row_of(key)
        return default if row is None else row

    def __getitem__(self, key: Any) -> int:
        row = self.get(key)
        if row is None:
            raise KeyError(key)
        return row

    def __contains__(self, key: Any) -> bool:
        return self.get(key) is not None

    # Contents

    def keys(self) -> KeyArray:
        """Returns a copy of the keys in row order: a tensor of numbers, or else a NumPy array."""
        with self._lock():
            return self._table.keys()

    def items(self) -> Iterator[tuple[Any, int]]:
        with self._lock():
            table = self._table
            keys, rows = table.live_keys()
        known = _as_list(table.key_type.decode(keys.items, keys.text))
        return iter(zip(known, rows.tolist(), strict=True))

    def __iter__(self) -> Iterator[Any]:
        return iter(_as_list(self.keys()))

    def __reversed__(self) -> Iterator[Any]:
        return iter(_as_list(self.keys())[::-1])

    @_compat.never_traced
    def __len__(self) -> int:
        return _C.counts(self._parts())[0]

    def __repr__(self) -> str:
        return f"HashMap({len(self)} keys, dtype={self._table.key_type}, device='{self.device}')"

    # Changes

    def insert(self, keys: Any) -> Tensor:
        """Returns the keys' rows in their shape, adding those that are new. Keys may repeat.

        Compiled code cannot grow the map or widen its type: see `reserve`.
        """
        if torch.compiler.is_dynamo_compiling():
            parts = self._table.parts
            if (traced := trace_keys(keys, self._table.kind, parts[1].dtype)) is not None:
                return cast(Tensor, _insert(parts, traced.items, traced.text))
        return self._insert_growing(keys)

    @_compat.never_traced
    def _insert_growing(self, keys: Any) -> Tensor:
        with self._lock():
            return self._insert(*self._writable().admitting_keys(keys))

    def _insert(self, table: Table, keys: Encoded) -> Tensor:
        rows, parts = _C.insert(table.parts, keys.items, keys.text)
        self._replace(Table(parts, table.kind, table.fixed))
        return rows

    def erase(self, keys: Any) -> Tensor:
        """Removes keys, and returns a mask of those that were present. No row changes."""
        if torch.compiler.is_dynamo_compiling():
            return cast(Tensor, _erase(self._table.parts, *self._table.query(keys)))
        with self._lock():
            table = self._writable()
            present = _erase(table.parts, *table.query(keys))
            self._replace(table)
        return cast(Tensor, present)

    def pop(self, key: Any, default: T = _REQUIRED) -> int | T:
        """Removes one key and returns its row, or returns `default` if that is given."""
        with self._lock():
            row = self.get(key)
            if row is not None:
                self.erase(key)
                return row
        if default is _REQUIRED:
            raise KeyError(key)
        return default

    def reserve(self, size: int) -> None:
        """Makes room for the map to reach `size` keys. An erased key's row is not used again."""
        size = _checked_size(size)
        with self._lock():
            table = self._writable()
            self._replace(table._replace(parts=_C.reserve(table.parts, size)))
            self._reserved = size

    def compact(self) -> Tensor:
        """Numbers the rows without gaps again, and returns each key's old row.

        The map shrinks to its keys, or to the size last reserved.
        """
        with self._lock():
            rows, parts = _C.compact(self._parts(), self._reserved)
            self._replace(self._table._replace(parts=parts))
        return rows

    def __ior__(self, other: Any) -> HashMap:
        if isinstance(other, HashMap):
            with other._lock():
                table = other._table
                keys, rows = table.live_keys()
            if len(rows) > 0:
                with self._lock():
                    self._insert(*self._writable().admitting(table.column(keys)))
        else:
            self.insert(other)
        return self

    def __or__(self, other: Any) -> HashMap:
        return self.copy().__ior__(other) if isinstance(other, HashMap) else NotImplemented

    def _lock(self) -> threading.RLock:
        # One for each process: a forked child must not wait for a thread that it does not have.
        locks = vars(self).setdefault("_locks", {})
        return cast(
            threading.RLock,
            locks.get(os.getpid()) or locks.setdefault(os.getpid(), threading.RLock()),
        )

    def _writable(self) -> Table:
        """The table to change. Processes cannot take turns, so all but one work on a copy."""
        lines = self._table.parts[0]
        borrowed = lines.is_cpu and lines.is_shared() and self._owner != os.getpid()
        return self._table.copy_to(self.device) if borrowed else self._table

    def _replace(self, table: Table) -> None:
        if table.parts[0] is not self._table.parts[0]:
            if self._owner == os.getpid():
                table.transform(Tensor.share_memory_)
            self._set_table(table)

    def _set_table(self, table: Table) -> None:
        if not torch.compiler.is_dynamo_compiling():
            for part in table.parts:
                _compat.expect_growth(part)
        self._table = table

    # Memory

    def copy(self) -> HashMap:
        return self._derive(lambda table: table.copy_to(table.device))

    def __copy__(self) -> HashMap:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> HashMap:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        from .._saved import reduce_map

        return reduce_map(self)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> HashMap:
        """Returns the map on `device`: itself if it is there, or else a copy."""
        target = torch.empty(0, device=device).device  # fills in a missing index
        if target == self.device:
            return self
        return self._derive(lambda table: table.copy_to(target, non_blocking))

    def pin_memory(self) -> HashMap:
        """Returns the map in pinned memory: itself if it is there, or else a copy."""
        return self if self.is_pinned() else self._derive(Table.pin_memory)

    def is_pinned(self) -> bool:
        return all(part.is_pinned() for part in self._parts())

    def share_memory_(self) -> HashMap:
        with self._lock():
            if not self.is_shared():
                self._table.transform(Tensor.share_memory_)
                self._owner = os.getpid()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self._parts())

    def _parts(self) -> list[Tensor]:
        return self._table.parts

    def _derive(self, derive: Callable[[Table], Table]) -> HashMap:
        with self._lock():
            return self._of(derive(self._table), self._reserved)


def _checked_size(size: int) -> int:
    if not 0 <= (size := operator.index(size)) <= _C.MAX_KEYS:
        raise ValueError(f"a table holds from 0 to {_C.MAX_KEYS} keys, not {size}")
    return size


def _as_list(keys: KeyArray) -> list[Any]:
    """Times stay NumPy's, as Python's own have no nanoseconds."""
    return keys.tolist() if isinstance(keys, Tensor) else list(keys)
