"""`ShardedHashTensor`: one table, of which each rank holds the keys that hash to it."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _C
from .._keys.column import NUMBER, first_true
from .._keys.encoding import as_keys
from .._keys.key_types import Encoded, KeyArray, KeyType
from .._keys.values import read_values
from .._tables.table import Table, find_duplicate
from .._tables.values import Number, checked_default
from ._exchange import Peers, Route, Send

_FAILED, _WANTS_ROWS, _WANTS_FOUND = 1, 2, 4


class ShardedHashTensor:
    """A `HashTensor` that is spread over the ranks of a group.

    Every rank must take part in making it, in each query, in the backward pass of each query, and
    in saving and loading. It is not an `nn.Module`, so that DDP does not synchronise its shards.

    Args:
        key: This rank's part of the keys: any part, or none. Keys must be distinct over all ranks.
        value: Their rows, which are copied. The shards live on this tensor's device, and require a
            gradient if it does.
        group: By default, all ranks.
    """

    def __init__(self, key: Any, value: Any, group: dist.ProcessGroup | None = None) -> None:
        self._peers = Peers(group)
        with self._peers.together():
            keys, key_type = as_keys(key)
            values = read_values(value, None, None)
            if keys.items.dim() != 1 or values.shape[:1] != keys.items.shape:
                raise ValueError(
                    "ShardedHashTensor: expected a vector of keys and a row for each, but the "
                    f"shapes are {tuple(keys.items.shape)} and {tuple(values.shape)}"
                )
        self._fill(*_agreed(self._peers, keys, key_type, values))

    def _fill(self, keys: Encoded, key_type: KeyType, values: Tensor) -> None:
        self._peers.agree_on_wire(values.device)
        self._table, rows = self._spread(keys, key_type, values)
        self._values = nn.Parameter(rows, values.requires_grad)
        self._length = sum(self._peers.gather(len(rows)))

    def _spread(self, keys: Encoded, key_type: KeyType, values: Tensor) -> tuple[Table, Tensor]:
        """Sends each row to its owner, and returns this rank's."""
        peers, device = self._peers, values.device
        keys, order, counts = group_by_owner(keys, key_type.kind, peers.size)
        route = Route(counts, *peers.exchange_counts([counts]))
        keys = peers.send_keys(keys, route)
        rows = peers.send(values.detach()[order.to(device)], route)
        with peers.together():
            try:
                table = Table.build(keys, key_type.kind, device, fixed=True)
            except ValueError:
                # Its message gives positions in the shard, which mean nothing to the user.
                if (duplicate := find_duplicate(keys, key_type)) is None:
                    raise
                message = f"keys must be distinct over all ranks, but {duplicate[0]} is repeated"
                raise ValueError(message) from None
        return table, rows

    # This rank's shard

    def local_keys(self) -> KeyArray:
        """Returns a copy of the keys that this rank owns."""
        return self._table.decoded_keys()

    @property
    def local_values(self) -> nn.Parameter:
        """The rows of `local_keys()`. Their `grad` is the sum over all ranks' queries."""
        return self._values

    def __len__(self) -> int:
        """The number of keys on all ranks."""
        return self._length

    def __repr__(self) -> str:
        return (
            f"ShardedHashTensor({len(self)} keys, {len(self._values)} of them here, "
            f"rows of shape {tuple(self._values.shape[1:])})"
        )

    # Queries

    def get(self, query: Any, default: Number | None = None) -> Tensor:
        """Returns the rows of this rank's query. A missing key is as in `HashTensor.get`."""
        dtype = self._values.dtype
        wanted = _WANTS_ROWS | (0 if default is None and dtype.is_signed else _WANTS_FOUND)
        rows, found = self._ask(query, wanted, default)
        if default is not None:
            missing = ~found.view(found.shape + (1,) * (rows.dim() - found.dim()))
            return torch.where(missing, rows.new_tensor(checked_default(default, dtype)), rows)
        if not dtype.is_signed and (position := first_true(~found)) is not None:
            raise KeyError(
                f"the key at position {position} is missing; "
                f"{dtype} has no marker for that, so give a default"
            )
        return rows

    def __getitem__(self, query: Any) -> Tensor:
        return self.get(query)

    __iter__ = None  # or Python would query 0, 1, 2 and so on for ever

    def contains(self, query: Any) -> Tensor:
        """Returns a bool mask in the query's shape."""
        return self._ask(query, _WANTS_FOUND)[1]

    def _ask(self, query: Any, wanted: int, default: Number | None = None) -> tuple[Tensor, Tensor]:
        """The rows and whether they were found, each only if some rank wants it."""
        peers, table, values = self._peers, self._table, self._values
        try:
            if default is not None:
                checked_default(default, values.dtype)
            keys, counts, picks = self._distinct(query)
        except Exception:
            peers.exchange_counts([[0] * peers.size, [_FAILED] * peers.size])
            raise
        received, flags = peers.exchange_counts([counts, [wanted] * peers.size])
        if _FAILED in flags:
            raise RuntimeError(f"the query on rank {flags.index(_FAILED)} raised an error")
        route = Route(counts, received)
        owned = peers.send_keys(keys, route)

        rows = found = picks
        if any(flag & _WANTS_ROWS for flag in flags):
            marker = float("nan") if values.is_floating_point() or values.is_complex() else -1
            marker = marker if values.dtype.is_signed else 0
            returned = Send.apply(table.gather(owned, values, marker, None), peers, route.back())
            rows = _picked(returned, picks, marker)
        if any(flag & _WANTS_FOUND for flag in flags):
            found = _picked(peers.send(table.find(owned) >= 0, route.back()), picks, False)
        return rows, found

    def _distinct(self, query: Any) -> tuple[Encoded, list[int], Tensor]:
        """The distinct keys by owner, the count per rank, and each query key's position or -1."""
        table, device = self._table, self._values.device
        keys = table.query(query)
        if not keys.items.is_cpu and keys.items.device != device:
            raise RuntimeError(
                f"the table is on {device} and the query on {keys.items.device}; move it with .to()"
            )
        if table.kind == NUMBER:  # every rank must send keys of the same dtype
            keys = keys.cast_exactly(table.keys.dtype)
        distinct, inverse = keys.unique()
        grouped, order, counts = group_by_owner(distinct, table.kind, self._peers.size)
        places = torch.empty_like(order)
        places[order] = torch.arange(len(order), device=order.device)
        picks = places[inverse.view(-1)].view(inverse.shape)
        return grouped, counts, (picks if keys.valid is None else picks.where(keys.valid, -1))

    # torch.distributed.checkpoint

    def state_dict(self) -> dict[str, Any]:
        from ._checkpoint import to_state

        return to_state(self._peers, self._table.keys_at(), self._table.kind, self._values)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """`local_values` stays the same parameter, in the same order if the keys are unchanged."""
        from ._checkpoint import from_state

        keys, key_type, values = from_state(self._peers, state_dict)
        own = self._values
        table, rows = self._spread(keys, key_type, values.to(own.device, own.dtype))
        if key_type == self._table.key_type and rows.shape == own.shape:
            positions = table.find(self._table.keys_at())
            if first_true(positions < 0) is None:
                table, rows = self._table, rows[positions]
        self._length = sum(self._peers.gather(len(rows)))
        if table is self._table:
            own.detach().copy_(rows)
        else:
            self._table, own.data, own.grad = table, rows, None
            _C.refresh_leaf_shape(own)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        name: str,
        group: dist.ProcessGroup | None = None,
        *,
        device: torch.device | str | int = "cpu",
    ) -> ShardedHashTensor:
        """Opens the table that `checkpoint.save({name: table}, checkpoint_id=path)` wrote."""
        from ._checkpoint import from_state, read_state

        result = cls.__new__(cls)
        result._peers = peers = Peers(group)
        keys, key_type, values = from_state(peers, read_state(peers, path, name))
        result._fill(keys, key_type, values.to(device))
        return result


def group_by_owner(keys: Encoded, kind: str, ranks: int) -> tuple[Encoded, Tensor, list[int]]:
    """A vector of keys sorted by owner, their former positions, and each rank's count."""
    owners = keys.native.owners(kind, ranks)
    order = owners.to(torch.int32).argsort(stable=True)
    return keys.take(order), order, owners.bincount(minlength=ranks).tolist()


def _agreed(
    peers: Peers, keys: Encoded, key_type: KeyType, values: Tensor
) -> tuple[Encoded, KeyType, Tensor]:
    """Checks that the ranks' types agree, and gives those types to a rank that has no keys."""
    own = key_type, values.dtype, tuple(values.shape[1:]), values.requires_grad
    parts = peers.gather((len(values), own))
    types = [part for count, part in parts if count > 0] or [parts[0][1]]
    if len(set(types)) > 1:
        texts = [f"{k} keys and {d} rows of shape {s}, requires_grad={g}" for k, d, s, g in types]
        raise ValueError(
            "ShardedHashTensor: the ranks' parts must be alike, but they have "
            + "; ".join(dict.fromkeys(texts))
        )
    if len(values) > 0:
        return keys, key_type, values
    key_type, dtype, shape, requires_grad = types[0]
    none = values.new_empty((0, *shape), dtype=dtype, requires_grad=requires_grad)
    return as_keys([], key_type.name)[0], key_type, none


def _picked(received: Tensor, picks: Tensor, marker: Number) -> Tensor:
    """The received rows at `picks`, and the marker where that is -1."""
    if first_true(picks < 0) is not None:
        received = torch.cat([received, received.new_full((1, *received.shape[1:]), marker)])
        picks = picks % len(received)
    rows = received.index_select(0, picks.reshape(-1).to(received.device))
    return rows.view(picks.shape + received.shape[1:])
