"""A table's tensors at one moment: what `HashMap` and `HashTensor` are both built on."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .. import _C, _compat
from .._compile import shapes  # noqa: F401  (registers the operators' result shapes)
from .._keys.column import NUMBER, Column, Run, first_true
from .._keys.containers import read_column
from .._keys.encoding import encode_query, read_keys, simple_keys, trace_keys
from .._keys.key_types import Encoded, KeyArray, KeyType, choose_type, encode_keys, unfit_position

_build = torch.ops.pinion.hash_build.default
_copy = torch.ops.pinion.hash_copy.default
_find = torch.ops.pinion.hash_find.default
_gather = torch.ops.pinion.hash_gather.default
_gather_into = torch.ops.pinion.hash_gather_into.default


class Table(NamedTuple):
    parts: list[Tensor]  # as in ops/hash/table.h
    kind: str
    fixed: bool = False  # the user chose the type, so no key may change it

    @staticmethod
    def build(
        keys: Encoded, kind: str, device: torch.device, capacity: int = 0, fixed: bool = False
    ) -> Table:
        # A seed of a graph's own would keep it out of the compiler's cache.
        seed = None if torch.compiler.is_compiling() else secrets.randbits(63)
        if kind == NUMBER:
            return Table(_build(keys.items.to(device), None, capacity, seed), kind, fixed)
        try:
            table = Table(_build(keys.items, keys.text, capacity, seed), kind, fixed)
        except ValueError:
            # The operator's own message would show a key as it is stored.
            if keys.items.dim() != 1 or (repeat := find_repeat(keys, KeyType(kind))) is None:
                raise
            raise ValueError(
                "keys must be distinct, but {} is at positions {} and {}".format(*repeat)
            ) from None
        return table if device.type == "cpu" else table.copy_to(device)

    @property
    def device(self) -> torch.device:
        return self.parts[0].device

    @property
    def key_type(self) -> KeyType:
        return KeyType(self.kind, self.parts[1].dtype)

    # Queries

    def query(self, query: Any) -> Encoded:
        if type(query) is Tensor and self.kind == NUMBER:
            return Encoded(query)
        if torch.compiler.is_dynamo_compiling():
            traced = trace_keys(query, self.kind, self.parts[1].dtype)
            if traced is not None:
                return traced
        return self._read_query(query)

    @_compat.never_traced
    def _read_query(self, query: Any) -> Encoded:
        if (simple := simple_keys(query, self.kind)) is not None:
            return simple
        column, key_type = read_column(query), self.key_type
        if column.family != key_type.family and self._takes_any_type():
            column = Column(None, column.shape, [])
        return encode_query(column, key_type)

    def find(self, query: Encoded, if_missing: str | None = None) -> Tensor:
        """With `if_missing`, a miss is a `KeyError` whose message ends so."""
        try:
            return cast(Tensor, _find(self.parts, query.items, query.text, query.valid, if_missing))
        except IndexError as error:  # C++ has no KeyError to raise
            raise KeyError(str(error)) from None

    def gather(self, query: Encoded, values: Tensor, fill: Any, out: Tensor | None) -> Tensor:
        """Finds the keys and copies their rows of `values`, in one pass."""
        try:
            if out is None:
                return cast(Tensor, _gather(self.parts, *query, values, fill)[0])
            _gather_into(self.parts, *query, values, fill, out)
        except IndexError as error:
            raise KeyError(str(error)) from None
        return out

    @_compat.never_traced
    def row_of(self, key: Any) -> int | None:
        rows = self.find(self.query(key))
        if rows.dim() != 0:
            raise TypeError(
                f"expected one key, not a query of shape {tuple(rows.shape)}; "
                "use find() or contains()"
            )
        return row if (row := int(rows)) >= 0 else None

    # Contents

    def live_keys(self) -> tuple[Encoded, Tensor]:
        """The keys that are not erased, and their rows."""
        rows = _C.live_rows(self.parts)
        return self.keys_at(rows), rows

    def keys_at(self, rows: Tensor) -> Encoded:
        return Encoded(*_C.keys_at(self.parts, rows))

    def keys(self) -> KeyArray:
        keys, _ = self.live_keys()
        return self.key_type.decode(keys.items, keys.text)

    def column(self, keys: Encoded) -> Column:
        """Some of this table's keys, as a user could have given them."""
        run = Run(keys.items.cpu(), unit=self.key_type.unit)
        return Column(self.key_type.family, tuple(keys.items.shape), [run], text=keys.text)

    # Changes of type

    def _takes_any_type(self) -> bool:
        """An empty table that nothing has given a type holds int64 until its first key."""
        untyped = not self.fixed and self.key_type == KeyType(NUMBER)
        return untyped and _C.counts(self.parts)[1] == 0

    def admitting_keys(self, keys: Any) -> tuple[Table, Encoded]:
        """`admitting`, for keys as people hold them."""
        if type(keys) is Tensor and self.kind == NUMBER:
            own: Encoded | None = Encoded(keys)
        else:
            own = simple_keys(keys, self.kind)
        if own is not None and own.items.dtype == self.parts[1].dtype:
            return self, own
        return self.admitting(read_keys(keys))

    def admitting(self, column: Column) -> tuple[Table, Encoded]:
        """This table, or a copy of a wider type if it needs one to hold `column`, and the keys."""
        key_type = self.key_type
        if column.runs and self._takes_any_type():
            own = choose_type(column)
            if own.kind != NUMBER or own.dtype.is_floating_point or own.dtype.is_complex:
                empty = own.encode(Column(None, (0,), []))
                parts = _C.build_like(self.parts, empty.items, empty.text, len(self.parts[1]))
                return Table(parts, own.kind), encode_keys(column, own)
        key_type.require_family(column, "fill")
        if self.fixed:
            return self, encode_keys(column, key_type)
        if unfit_position(keys := key_type.encode(column)) is None:
            return self, keys
        present, rows = self.live_keys()
        old = self.column(present)
        wider = choose_type(old, column)
        keys = encode_keys(column, wider)
        return Table(_C.rekeyed(self.parts, wider.encode(old).items, rows), wider.kind), keys

    # Memory

    def transform(self, transform: Callable[[Tensor], Tensor]) -> Table:
        return Table([transform(part) for part in self.parts], self.kind, self.fixed)

    def copy_to(self, device: torch.device, non_blocking: bool = False) -> Table:
        return self.transform(lambda part: _copy(part, checked_device(device), non_blocking))

    def pin_memory(self) -> Table:
        return self.transform(Tensor.pin_memory)

    def __reduce__(self) -> tuple[Any, ...]:
        from .._saved import reduce_table

        return reduce_table(self)


def checked_device(device: torch.device | str | int) -> torch.device:
    device = torch.device(device)
    if device.type not in ("cpu", "cuda", "meta") and device.type != _compat.device_type():
        raise ValueError(f"a table can live on cpu, cuda or Pinion's device, not on {device}")
    return device


def find_repeat(keys: Encoded, key_type: KeyType) -> tuple[str, int, int] | None:
    """The first key of a vector that stands twice, as a user would write it, and its positions."""
    rows = _C.unique(keys.items, keys.text)[2]
    positions = torch.arange(len(rows), device=rows.device)
    if (position := first_true(rows != positions)) is None:
        return None
    key = key_type.decode(*_C.take(keys.items, keys.text, positions[position]))[0]
    return (repr(key) if isinstance(key, str | bytes) else f"{key}"), int(rows[position]), position
