"""A table's tensors at one moment: what `HashMap` and `HashTensor` look keys up in."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .. import _C, _compat
from .._compile import shapes  # noqa: F401  (registers the operators' result shapes)
from .._keys.column import NUMBER, Column, first_true, shown
from .._keys.containers import plain_tensor, read_column
from .._keys.encoding import simple_keys, trace_keys
from .._keys.key_types import BITS, Encoded, KeyArray, KeyType
from .saved_format import Reduced, fields, loader, reduced, require

_build = torch.ops.pinion.hash_build.default
_copy = torch.ops.pinion.hash_copy.default
_find = torch.ops.pinion.hash_find.default
_gather = torch.ops.pinion.hash_gather.default
_gather_into = torch.ops.pinion.hash_gather_into.default


class Table(NamedTuple):
    """A `TypedTable` of ops/hash/table.h."""

    lines: Tensor
    keys: Tensor
    text: Tensor | None
    kind: str
    fixed: bool = False

    @staticmethod
    def of(table: _C.Table) -> Table:
        return Table(table.lines, table.keys, table.text, table.kind, table.fixed)

    @property
    def native(self) -> _C.Table:
        return _C.Table(self.lines, self.keys, self.text, self.kind, self.fixed)

    @staticmethod
    def build(
        keys: Encoded,
        kind: str,
        device: torch.device,
        capacity: int = 0,
        fixed: bool = False,
        seed: int | None = None,
    ) -> Table:
        # A random seed would be a constant in the graph, so the compiler's cache would never hit.
        if seed is None and not torch.compiler.is_compiling():
            seed = secrets.randbits(63)
        if kind == NUMBER:
            lines, items = _build(keys.items.to(device), None, capacity, seed)
            return Table(lines, items, None, kind, fixed)
        try:
            lines, items, *text = _build(keys.items, keys.text, capacity, seed)
        except ValueError:
            # The operator's own message would show a key as it is stored.
            if keys.items.dim() != 1 or (duplicate := find_duplicate(keys, KeyType(kind))) is None:
                raise
            raise ValueError(
                "keys must be distinct, but {} is at positions {} and {}".format(*duplicate)
            ) from None
        table = Table(lines, items, text[0] if text else None, kind, fixed)
        return table if device.type == "cpu" else table.copy_to(device)

    @property
    def parts(self) -> list[Tensor]:
        """The table as the operators take it."""
        return [self.lines, self.keys] if self.text is None else [self.lines, self.keys, self.text]

    @property
    def device(self) -> torch.device:
        return self.keys.device

    @property
    def key_type(self) -> KeyType:
        return KeyType(self.kind, self.keys.dtype)

    # Queries

    def query(self, query: Any) -> Encoded:
        if isinstance(query, Tensor) and self.kind == NUMBER:
            return Encoded(query if type(query) is Tensor else plain_tensor(query))
        if torch.compiler.is_dynamo_compiling():
            traced = trace_keys(query, self.kind, self.keys.dtype)
            if traced is not None:
                return traced
        return self._read_query(query)

    @_compat.never_traced
    def _read_query(self, query: Any) -> Encoded:
        return simple_keys(query, self.kind) or self.encode(read_column(query))

    def encode(self, column: Column) -> Encoded:
        return Encoded.of(_C.encode_query(column.native, self.native))

    def find(self, query: Encoded, if_missing: str | None = None) -> Tensor:
        """With `if_missing`, a miss is a `KeyError` whose message ends with it."""
        try:
            return cast(Tensor, _find(self.parts, query.items, query.text, query.valid, if_missing))
        except IndexError as error:  # C++ has no KeyError to raise
            raise KeyError(str(error)) from None

    def gather(
        self, query: Encoded, values: Tensor, fill: Any, out: Tensor | None, sparse: bool = False
    ) -> Tensor:
        """Finds the keys and copies their rows of `values`, in one pass."""
        try:
            if out is None:
                return cast(Tensor, _gather(self.parts, *query, values, fill, sparse)[0])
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

    # Contents, of a table that has no erased keys

    @_compat.never_traced
    def keys_at(self, rows: slice = slice(None)) -> Encoded:
        table = self.native
        return Encoded.of(table.keys_at(torch.arange(table.size(), device="cpu")[rows]))

    def decoded_keys(self) -> KeyArray:
        return self.key_type.decode(self.keys_at())

    # Memory

    def transform(self, transform: Callable[[Tensor], Tensor]) -> Table:
        text = None if self.text is None else transform(self.text)
        return Table(transform(self.lines), transform(self.keys), text, self.kind, self.fixed)

    def copy_to(self, device: torch.device, non_blocking: bool = False) -> Table:
        return self.transform(lambda part: _copy(part, checked_device(device), non_blocking))

    def __reduce__(self) -> Reduced:
        bits = self.keys.view(BITS[self.keys.itemsize])  # pickle cannot load every dtype
        parts = self._replace(keys=bits).transform(Tensor.detach).parts
        state = {"parts": parts, "kind": self.kind, "dtype": self.keys.dtype, "fixed": self.fixed}
        return reduced(load_table, state)


# Another process gets the same memory. Validating it would read all of it in every worker.
ForkingPickler.register(Table, lambda table: (Table, tuple(table)))


@loader
def load_table(version: int, state: dict[str, Any]) -> Table:
    parts, kind, dtype, fixed = fields(
        version, state, parts=list, kind=str, dtype=torch.dtype, fixed=bool
    )
    require(
        len(parts) in (2, 3)
        and all(type(part) is Tensor and not part.requires_grad for part in parts)
        and len({part.device for part in parts}) == 1
        and parts[1].dtype == BITS[dtype.itemsize],
        "its tensors are not those of a table",
    )
    lines, bits, *text = parts
    table = Table(lines, bits.view(dtype), text[0] if text else None, kind, fixed)
    try:
        table.native.validate()
    except (TypeError, ValueError) as error:
        require(False, str(error))
    return table


def checked_device(device: torch.device | str | int) -> torch.device:
    device = torch.device(device)
    if device.type not in ("cpu", "cuda", "meta") and device.type != _compat.device_type():
        raise ValueError(f"a table can live on cpu, cuda or Pinion's device, not on {device}")
    return device


def find_duplicate(keys: Encoded, key_type: KeyType) -> tuple[str, int, int] | None:
    """The first duplicate key of a vector, as a user would write it, and its two positions."""
    rows = keys.unique()[1]
    positions = torch.arange(len(rows), device=rows.device)
    if (position := first_true(rows != positions)) is None:
        return None
    key = key_type.decode(keys.take(positions[position]))[0]
    return shown(key), int(rows[position]), position
