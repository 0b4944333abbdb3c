"""`ShardedHashTensor`: one table, of which each rank holds the keys that hash to it."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _C
from .._keys.column import first_true
from .._keys.encoding import as_keys
from .._keys.key_types import Encoded, KeyArray, KeyType
from .._keys.values import read_values
from .._tables.table import Table, find_duplicate
from .._tables.values import Number, checked_default
from ..nn._sharing import shards
from ._channel import channel_of
from ._exchange import Peers, attempt
from ._gradients import watch_gradients
from ._lookup import Lookup
from ._moves import spread
from ._saved_state import OptimizerStates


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
        self._channel = channel_of(group)
        with self._channel.ids().together():
            keys, key_type = as_keys(key)
            values = read_values(value, None, None)
            if keys.items.dim() != 1 or values.shape[:1] != keys.items.shape:
                raise ValueError(
                    "ShardedHashTensor: expected a vector of keys and a row for each, but the "
                    f"shapes are {tuple(keys.items.shape)} and {tuple(values.shape)}"
                )
        keys, key_type, values = _agreed(self._channel.ids(), keys, key_type, values)
        keys, rows = spread(self._channel, keys, key_type, {"values": values})
        self._fill(keys, key_type, rows["values"].to(values.device), values.requires_grad)

    def _fill(self, keys: Encoded, key_type: KeyType, rows: Tensor, requires_grad: bool) -> None:
        self._table, self._length = self._build(keys, key_type, rows.device)
        self._values = nn.Parameter(rows, requires_grad)
        self._number, self._saver = next(self._channel.numbers), OptimizerStates()
        shards[self._values] = weakref.ref(self)
        watch_gradients()

    def _build(self, keys: Encoded, key_type: KeyType, device: torch.device) -> tuple[Table, int]:
        """The table of this rank's keys, and the number of all ranks' keys."""
        peers = self._channel.ids()
        with peers.together():
            try:
                table = Table.build(keys, key_type.kind, device, fixed=True)
            except ValueError:
                # Its message gives positions in the shard, which mean nothing to the user.
                if (duplicate := find_duplicate(keys, key_type)) is None:
                    raise
                message = f"keys must be distinct over all ranks, but {duplicate[0]} is repeated"
                raise ValueError(message) from None
        return table, sum(peers.gather(len(keys.items)))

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
        values, dtype = self._values, self._values.dtype
        lookup, replies, served = self._ask(query, _C.Asks.ROWS, default)
        found = replies.found()
        rows = lookup.pool(replies, served, [], 1).view(found.shape + values.shape[1:])
        if (position := first_true(~found)) is None:
            return rows
        if default is None and not dtype.is_signed:
            raise KeyError(
                f"the key at position {position} is missing; "
                f"{dtype} has no marker for that, so give a default"
            )
        marker = math.nan if dtype.is_floating_point or dtype.is_complex else -1
        fill = rows.new_tensor(marker if default is None else checked_default(default, dtype))
        return rows.where(found.view(found.shape + (1,) * (values.dim() - 1)).to(rows.device), fill)

    def __getitem__(self, query: Any) -> Tensor:
        return self.get(query)

    __iter__ = None  # or Python would query 0, 1, 2 and so on for ever

    def contains(self, query: Any) -> Tensor:
        """Returns a bool mask in the query's shape."""
        return self._ask(query, _C.Asks.PRESENCE)[1].found().to(self._values.device)

    def _ask(
        self, query: Any, asks: _C.Asks, default: Number | None = None
    ) -> tuple[Lookup, _C.Replies, Any]:
        """The last is the rows that this rank has served, if any rank wanted them."""
        self._saver.settle(self, changes=True)
        channel, table, values = self._channel, self._table, self._values

        def read() -> _C.ShardInputs:
            if default is not None:
                checked_default(default, values.dtype)
            keys = table.query(query)
            if not keys.items.is_cpu and keys.items.device != values.device:
                raise RuntimeError(
                    f"the table is on {values.device} and the query on {keys.items.device}; "
                    "move it with .to()"
                )
            width = values.shape[1:].numel()
            return _C.ShardInputs.of_keys(keys.native_query, table.kind, asks, width, values)

        def serve(replies: _C.Replies, exchange: Callable[[], None]) -> Tensor | None:
            keys = Encoded.of(_C.encode_query(replies.ids(), table.native))
            rows = table.gather(keys, values, 0, None) if replies.wants_rows() else None
            replies.reply(rows, table.find(keys) >= 0)
            exchange()
            return rows

        inputs = attempt(read)
        lookup = Lookup(channel, channel.ids(), self._number, inputs)
        return lookup, *lookup.answer(inputs, serve)

    # torch.distributed.checkpoint. The first two are what `OptimizerStates` asks of a shard.

    def _own_keys(self) -> tuple[Encoded, KeyType]:
        return self._table.keys_at(), self._table.key_type

    def _state_by_row(self, optimizer: Any, group: dict[str, Any]) -> dict[str, Tensor]:
        return {
            name: each
            for name, each in optimizer.state.get(self._values, {}).items()
            if isinstance(each, Tensor) and each.shape[:1] == self._values.shape[:1]
        }

    def state_dict(self) -> dict[str, Any]:
        from ._checkpoint import to_state

        return to_state(self._channel.ids(), self._table.keys_at(), self._table.kind, self._values)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """`local_values` stays the same parameter, in the same order if the keys are unchanged."""
        from ._checkpoint import from_state

        keys, key_type, rows = from_state(self._channel, state_dict)
        own = self._values
        rows = rows.to(own.device, own.dtype)
        table, self._length = self._build(keys, key_type, own.device)
        if key_type == self._table.key_type and rows.shape == own.shape:
            positions = table.find(self._table.keys_at())
            if first_true(positions < 0) is None:
                own.detach().copy_(rows[positions])
                return
        self._saver.keep_by_id(self)
        self._table, own.data, own.grad = table, rows, None
        _C.refresh_leaf_shape(own)
        self._saver.align(self)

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
        from ._checkpoint import TRAINABLE, from_state, read_state

        result = cls.__new__(cls)
        result._channel = channel = channel_of(group)
        keys, key_type, rows = from_state(channel, state := read_state(channel.ids(), path, name))
        result._fill(keys, key_type, rows.to(device), state["kind"].startswith(TRAINABLE))
        return result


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
