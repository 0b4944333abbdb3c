"""How the nodes of one type are named: by keys, or by their positions."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _C, _compat
from .._keys.column import NUMBER, Column, first_true
from .._keys.key_types import Encoded, KeyArray, encode_keys
from .._tables.cached import CachedHashTensor
from .._tables.hash_map import HashMap
from .._tables.hash_tensor import HashTensor
from .._tables.table import Table
from ..data._columns import column_of, rows_of

Keyed = HashTensor | CachedHashTensor


@dataclass
class Nodes:
    name: str  # empty in a graph without types
    count: int | None  # unknown only for raw ids without keys
    table: Table | None = None  # of the keys, on the CPU
    follows_x: bool = False  # the keys are those of `x`, not `node_keys`

    @staticmethod
    def keyed(name: str, keys: Any, follows_x: bool = False) -> "Nodes":
        keys = keys._source if isinstance(keys, CachedHashTensor) else keys
        if not isinstance(keys, HashTensor):
            keys = HashTensor(keys.keys() if isinstance(keys, HashMap) else keys, device="cpu")
        # Copy the table: sending it to a worker moves its memory, which may be a mapped file's.
        return Nodes(name, len(keys), keys._table.copy_to(torch.device("cpu")), follows_x)

    def as_in(self, attributes: Any) -> "Nodes":
        """The nodes in the order and number that they have now, as `x` may have been replaced."""
        x = attributes.get("x")
        x = x._source if isinstance(x, CachedHashTensor) else x
        if isinstance(x, HashTensor):
            return Nodes(self.name, len(x), x._table) if self.follows_x else self
        count = len(x) if hasattr(x, "shape") else self.count
        if self.table is None:
            return Nodes(self.name, attributes.get("num_nodes", count))
        if count != self.count:
            raise ValueError(f"{self.label} have {self.count} keys, but x has {count} rows")
        return self

    @property
    def label(self) -> str:
        return f"the {self.name!r} nodes" if self.name else "the nodes"

    def __len__(self) -> int:
        if self.count is None:
            raise ValueError(
                f"{self.label} have raw ids, so give them a HashTensor as x, or node_keys"
            )
        return self.count

    def positions(self, ids: Column, source: str) -> Tensor:
        """`source` says where the ids are from."""
        if _C.check_column(ids.native, source) == 0:
            return torch.empty(0, dtype=torch.int64, device="cpu")
        if self.table is not None:
            complaint = f"of {source} is not among the keys of {self.label}, from x or node_keys"
            return rows_of(ids, self.table, complaint).cpu()
        advice = "For raw ids, give a HashTensor as x, or node_keys"
        items = encode_keys(ids)[0].items
        if ids.category != NUMBER or items.is_floating_point() or items.is_complex():
            raise TypeError(f"{source} must hold the positions of {self.label}. {advice}")
        positions = items.long()
        if (bad := first_true((positions < 0) | (positions >= len(self)))) is not None:
            raise ValueError(
                f"the node {ids.describe(bad)} of {source} is not a position among {self.label}, "
                f"of which there are {len(self)}. {advice}"
            )
        return positions

    def ids(self, positions: Tensor | None = None) -> Column:
        """The ids of the nodes at these positions, by default of all nodes."""
        positions = torch.arange(len(self), device="cpu") if positions is None else positions
        if self.table is None:
            return column_of(positions)
        keys = self.table.native.keys_at(positions)
        return column_of(keys.items, self.table.kind, keys.text)

    def keys(self) -> KeyArray:
        if self.table is None:
            return torch.arange(len(self), device="cpu")
        return self.table.decoded_keys()

    def rows_in(self, table: HashTensor) -> Tensor:
        """Each node's row, on the CPU, and zeros for a node that the table lacks."""
        return table.get(self.keys(), default=0).detach().cpu()

    def lookup_table(self) -> Table:
        if self.table is not None:
            return self.table
        return Table.build(Encoded(self.ids().runs[0].values), NUMBER, torch.device("cpu"))

    @functools.cached_property
    def differ_from_positions(self) -> bool:
        if self.table is None or self.table.key_type.name != torch.int64:
            return self.table is not None
        return not self.table.keys[: len(self)].equal(torch.arange(len(self), device="cpu"))


def rows_by_key(table: Keyed, keys: Any) -> Tensor:
    """Looks up rows. In a worker they are gathered straight into shared memory, saving a copy."""
    is_vector = isinstance(keys, Tensor) and keys.dim() == 1
    in_worker = torch.utils.data.get_worker_info() is not None
    if not (is_vector and in_worker and isinstance(table, HashTensor) and table.is_cpu):
        return table[keys]
    shape = torch.Size([len(keys), *table.shape[1:]])
    if table.requires_grad or shape.numel() == 0:
        return table[keys]
    storage = _compat.new_shared_storage(shape.numel() * table.itemsize)
    out = torch.empty(0, dtype=table.dtype, device="cpu").set_(storage).view(shape)
    return table.get(keys, out=out)
