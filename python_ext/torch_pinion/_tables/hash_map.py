"""`HashMap`: the Python wrapper of ops/hash/map.h."""

from __future__ import annotations

import operator
import os
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .. import _C, _compat
from .._device.storages import share
from .._keys.column import Column
from .._keys.containers import check_size, read_column
from .._keys.encoding import as_keys, read_keys, simple_column, trace_keys
from .._keys.key_types import Encoded, KeyArray, KeyType
from . import mappings, tracing
from .saved_format import Reduced, class_of, fields, loader, reduced, require
from .table import Table, checked_device

T = TypeVar("T")

_insert = torch.ops.pinion.hash_insert.default
_erase = torch.ops.pinion.hash_erase.default

_REQUIRED: Any = object()

# Maps by `id`, because a function that runs during tracing takes only constant arguments.
_by_identity: weakref.WeakValueDictionary[int, HashMap] = weakref.WeakValueDictionary()

# The library's own fork handler runs too late to wait for changes that call back into Python.
os.register_at_fork(
    before=_C.pause_tables, after_in_parent=_C.resume_tables, after_in_child=_C.resume_tables
)


class HashMap:
    """Maps keys to rows, numbered in the order of insertion, as a `dict` would.

    Keys are numbers, strings, bytes, UUIDs or timestamps, all of one kind. A query has any shape,
    and may be on the CPU wherever the map is. Any method may be called from several threads at
    once, and one that raises has changed nothing.

    Args:
        keys: Distinct keys, in a tensor, array, column or sequence. The map keeps its own copy.
        dtype: The type in which every key must fit. By default the keys' own, widened when a
            later key needs it.
        device: Where the map lives. By default, where the keys are.
        capacity: As for `reserve`.
    """

    # The table that compiled code passes to the operators: the core's handle. For a map built in a
    # graph it is the real tensors, and the map has no core until eager code uses it.
    _traced: Table
    _exported: Table  # an exported program holds the table itself
    _capacity = 0
    _adopted: _C.Map | None = None

    def __init__(
        self,
        keys: Any = None,
        *,
        dtype: Any = None,
        device: torch.device | str | int | None = None,
        capacity: int | None = None,
    ) -> None:
        self._capacity = 0 if capacity is None else check_size(operator.index(capacity))
        encoded, key_type = as_keys([] if keys is None else keys, dtype)
        if device is None:
            device = keys.device if isinstance(keys, Tensor) else torch.empty(0).device
        self._traced = Table.build(
            encoded, key_type.kind, checked_device(device), self._capacity, dtype is not None
        )
        if not torch.compiler.is_dynamo_compiling():
            self._adopt()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, _send)

    @classmethod
    def _of(cls, core: _C.Map) -> HashMap:
        result = object.__new__(cls)
        result._adopt(core)
        return result

    @_compat.never_traced
    def _adopt(self, core: _C.Map | None = None) -> _C.Map:
        core = core or _C.Map(_C.ExportedMap(self._traced.native, self._capacity))
        adopted: _C.Map = vars(self).setdefault("_adopted", core)  # one thread wins
        self._traced = Table.of(adopted.handle())
        _by_identity[id(self)] = self
        return adopted

    @property
    def _core(self) -> _C.Map:
        return self._adopted or self._adopt()

    @property
    def _table(self) -> Table:
        """The current table. It stays readable however the map changes."""
        if torch.compiler.is_dynamo_compiling():
            return _snapshot_untraced(self)
        return Table.of(self._core.snapshot())

    def _locked(self, action: Callable[[], T]) -> T:
        """Runs the action with no other thread's change in between."""
        results: list[T] = []
        self._core.locked(lambda: results.append(action()))
        return results[0]

    @property
    def dtype(self) -> Any:
        """A `torch.dtype` for numbers, a NumPy dtype for times, or `str`, `bytes` or `UUID`."""
        return self._traced.key_type.name

    @property
    def device(self) -> torch.device:
        return self._traced.device

    @property
    def nbytes(self) -> int:
        """The size of the table, including the keys and the unused capacity."""
        return sum(part.nbytes for part in self._parts())

    # Lookups

    def find(self, query: Any) -> Tensor:
        """Returns int64 rows in the query's shape, with -1 for a missing key."""
        table, encoded = self._prepare(query)
        rows = table.find(encoded)
        if torch.compiler.is_dynamo_compiling():
            tracing.after_lookup(self._traced, rows)
        return rows

    def _prepare(self, query: Any) -> tuple[Table, Encoded]:
        """A table to search, and the query in that table's type."""
        if not torch.compiler.is_dynamo_compiling():
            table = self._for_program() if _compat.is_recording_a_program() else self._table
            return table, table.query(query)
        if (traced := trace_keys(query, *self._traced.key_type)) is None:
            return _prepare_untraced(self, query)
        if _compat.is_exporting() and tracing.is_handle(self._traced):
            _keep_for_export(id(self))
            return self._exported, traced
        return self._traced, traced

    def _for_program(self) -> Table:
        """A recorded program may be saved, so its table must not hold erased keys."""
        with _compat.outside_tracing():
            return Table.of(self._core.for_saving().table)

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
        keys, _, key_type = self._contents()
        return key_type.decode(keys)

    def items(self) -> Iterator[tuple[Any, int]]:
        keys, rows, key_type = self._contents()
        return iter(zip(_as_list(key_type.decode(keys)), rows.tolist(), strict=True))

    @_compat.never_traced
    def _contents(self) -> tuple[Encoded, Tensor, KeyType]:
        contents = self._core.contents()
        return Encoded.of(contents.keys), contents.rows, KeyType.of(contents.type)

    def __iter__(self) -> Iterator[Any]:
        return iter(_as_list(self.keys()))

    def __reversed__(self) -> Iterator[Any]:
        return iter(_as_list(self.keys())[::-1])

    @_compat.never_traced
    def __len__(self) -> int:
        return self._core.size()

    def __repr__(self) -> str:
        return f"HashMap({len(self)} keys, dtype={self._traced.key_type}, device='{self.device}')"

    # Changes

    def _trace_change(self, keys: Any) -> Encoded | None:
        if torch.compiler.is_dynamo_compiling() and tracing.can_change(self._traced):
            return trace_keys(keys, *self._traced.key_type)
        return None

    def insert(self, keys: Any) -> Tensor:
        """Returns the keys' rows in their shape, adding those that are new. Duplicates are fine.

        Compiled code cannot grow the map or widen its type: see `reserve`.
        """
        if (traced := self._trace_change(keys)) is not None:
            return cast(Tensor, _insert(self._traced.parts, traced.items, traced.text))
        return self._insert(keys)

    @_compat.never_traced
    def _insert(self, keys: Any) -> Tensor:
        rows, widened = self._core.insert(self._read(keys).native)
        if widened:
            self._locked(lambda: self._adopt(self._core))
        return rows

    def _read(self, keys: Any) -> Column:
        if isinstance(keys, HashMap):
            encoded, _, key_type = keys._contents()
            return key_type.column(encoded._replace(items=encoded.items.cpu()))
        return simple_column(keys, self._traced.kind) or read_keys(keys)

    def erase(self, keys: Any) -> Tensor:
        """Removes keys, and returns a mask of those that were present. No row changes."""
        if (traced := self._trace_change(keys)) is not None:
            return cast(Tensor, _erase(self._traced.parts, *traced))
        return self._erase(keys)

    @_compat.never_traced
    def _erase(self, keys: Any) -> Tensor:
        return self._core.erase(read_column(keys).native)

    @_compat.never_traced
    def pop(self, key: Any, default: T = _REQUIRED) -> int | T:
        """Removes one key and returns its row, or returns `default` if that is given."""

        def take() -> int | None:
            if (row := self.get(key)) is not None:
                self.erase(key)
            return row

        row = self._locked(take)
        if row is None and default is _REQUIRED:
            raise KeyError(key)
        return default if row is None else row

    @_compat.never_traced
    def reserve(self, size: int) -> None:
        """Reserves capacity for the map to reach `size` keys. Erased keys' rows are not reused."""
        self._core.reserve(check_size(operator.index(size)))

    @_compat.never_traced
    def compact(self) -> Tensor:
        """Numbers the rows without gaps again, and returns each key's old row.

        The map shrinks to its keys, or to the size last reserved.
        """
        return self._core.compact()

    def __ior__(self, other: Any) -> HashMap:
        if not isinstance(other, HashMap) or len(other) > 0:
            self.insert(other)
        return self

    def __or__(self, other: Any) -> HashMap:
        return self.copy().__ior__(other) if isinstance(other, HashMap) else NotImplemented

    # Memory

    def copy(self) -> HashMap:
        return self._copy_to(self.device, False)

    def __copy__(self) -> HashMap:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> HashMap:
        return self.copy()

    def __reduce__(self) -> Reduced:
        saved = self._core.for_saving()
        return reduced(
            load_map, {"table": Table.of(saved.table), "reserved": saved.reserved}, self, HashMap
        )

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> HashMap:
        """Returns the map on `device`: itself if it is there, or else a copy."""
        target = torch.empty(0, device=device).device  # fills in a missing index
        return self if target == self.device else self._copy_to(target, non_blocking)

    @_compat.never_traced
    def _copy_to(self, device: torch.device, non_blocking: bool) -> HashMap:
        return self._of(self._core.copy_to(checked_device(device), non_blocking))

    def pin_memory(self) -> HashMap:
        """Returns the map in pinned memory: itself if it is there, or else a copy."""
        return self if self.is_pinned() else self._of(self._core.copy_pinned())

    def is_pinned(self) -> bool:
        return all(part.is_pinned() for part in self._parts())

    def share_memory_(self) -> HashMap:
        """Moves the map to shared memory, where it stays as it grows."""
        self._core.share(share)
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self._parts())

    def _parts(self) -> list[Tensor]:
        return self._table.parts


_prepare_untraced = _compat.never_traced(HashMap._prepare)
_snapshot_untraced: Callable[[HashMap], Table] = _compat.never_traced(lambda table: table._table)


@_compat.run_while_tracing
def _keep_for_export(identity: int) -> None:
    table = _by_identity[identity]
    table._exported = table._for_program()


@loader
def load_map(version: int, state: dict[str, Any]) -> HashMap:
    table, reserved = fields(version, state, table=Table, reserved=int)
    require(0 <= reserved <= len(table.keys), "it reserves more than its capacity")
    cls: type[HashMap] = class_of(state, HashMap)
    return cls._of(_C.Map(_C.ExportedMap(table.native, reserved)))


def _send(table: HashMap) -> Reduced:
    if (file := mappings.file_of(table._parts())) is not None:
        return _receive_file, (type(table), file)
    return _receive, (type(table), table._core.for_sending(share))


def _receive_file(cls: type[HashMap], file: Any) -> HashMap:
    return cls._of(mappings.receive(file).map())


def _receive(cls: type[HashMap], contents: _C.ExportedMap) -> HashMap:
    return cls._of(_C.Map(contents, borrowed=True))


ForkingPickler.register(HashMap, _send)


def _as_list(keys: KeyArray) -> list[Any]:
    """Times stay NumPy scalars, because Python's `datetime` has no nanoseconds."""
    return keys.tolist() if isinstance(keys, Tensor) else list(keys)
