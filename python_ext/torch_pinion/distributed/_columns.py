"""Moves keys and rows between their owning ranks and saved columns, which are split evenly.

The columns are those of a local embedding's `state_dict`, so either kind of module loads both.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .. import _C
from .._keys.column import NUMBER
from .._keys.key_types import Encoded, KeyType, encode_keys
from ._checkpoint import joined
from ._exchange import Peers, Route, lengths_of
from ._sharded import group_by_owner


def in_one_type(peers: Peers, keys: list[Encoded], own: KeyType) -> tuple[list[Encoded], KeyType]:
    """Casts to one key type for all ranks. Shards widen separately, or may have no type yet."""
    has_keys = any(len(each.items) > 0 for each in keys)
    types = list(dict.fromkeys(each for each in peers.gather(own if has_keys else None) if each))
    types = types or peers.gather(own)[:1]
    wider = [KeyType(NUMBER, each) for each in (torch.int64, torch.uint64, torch.float64)]
    for key_type in types + wider * (types[0].kind == NUMBER):
        try:
            fitted = [_fitted(each, own, key_type) for each in keys]
        except ValueError:
            fitted = []
        if all(peers.gather(bool(fitted))):
            return fitted, key_type
    raise ValueError(f"no one type holds the ids of all shards, which have {list(map(str, types))}")


def _fitted(keys: Encoded, own: KeyType, key_type: KeyType) -> Encoded:
    items = keys.items.cpu()
    if len(items) == 0:
        text = items.new_empty(0, dtype=torch.uint8) if key_type.has_text else None
        return Encoded(items.new_empty(0, dtype=key_type.dtype), text)
    return encode_keys(own.column(keys._replace(items=items)), key_type)[0]


def key_columns(peers: Peers, keys: Encoded) -> tuple[DTensor, DTensor]:
    """The key column (for strings, end offsets into all ranks' text), and the text column."""
    if keys.text is None:
        return joined(peers, keys.items), joined(peers, keys.items.new_empty(0, dtype=torch.uint8))
    before = sum(peers.gather(len(keys.text))[: peers.rank])
    return joined(peers, keys.items + before), joined(peers, keys.text)


def kind_entry(key_type: KeyType) -> Tensor:
    return torch.tensor(list(key_type.kind.encode()), dtype=torch.uint8, device="cpu")


def _part(peers: Peers, column: Any) -> Tensor:
    """This rank's even share of a column. A plain tensor is the whole column, on every rank."""
    if not isinstance(column, Tensor) or column.dim() == 0:
        raise ValueError("an entry is not a tensor of rows")
    if isinstance(column, DTensor):
        return column.to_local().detach().cpu()
    size = -(-len(column) // peers.size)
    return column.detach()[size * peers.rank : size * (peers.rank + 1)].cpu()


def to_owners(
    peers: Peers, kind: Any, items: Any, text: Any, columns: dict[str, Any]
) -> tuple[Encoded, KeyType, dict[str, Tensor]]:
    """This rank's keys and their rows of the columns, in the saved order."""
    with peers.together():
        name = bytes(kind.tolist()).decode(errors="replace")
        if not _C.is_kind(name):
            raise ValueError("'key_kind' is an unknown kind of key")
        own, own_text = _part(peers, items), _part(peers, text)
        rows = {column: _part(peers, whole) for column, whole in columns.items()}
        if own.dim() != 1 or any(len(each) != len(own) for each in rows.values()):
            raise ValueError(f"its keys and {list(rows)} differ in number")
    keys, key_type = Encoded(own), KeyType(name, own.dtype)
    parts = peers.gather((len(own), int(own[-1]) if len(own) and key_type.has_text else 0))
    if sum(count for count, _ in parts) != len(items):
        raise ValueError(
            "it is from another number of ranks. Use torch.distributed.checkpoint with "
            "a LoadPlanner"
        )
    if key_type.has_text:
        ends = [0, *(end for count, end in parts if count > 0)]
        if ends != sorted(ends) or ends[-1] != len(text):
            raise ValueError("its keys and their text do not match")
        ends_here = own - ends[min(peers.rank, len(ends) - 1)]
        keys = Encoded(ends_here, peers.resplit(own_text, int(lengths_of(ends_here).sum())))
    keys, rows = spread(peers, keys, name, rows)
    return keys, key_type, rows


def spread(
    peers: Peers, keys: Encoded, kind: str, columns: dict[str, Tensor]
) -> tuple[Encoded, dict[str, Tensor]]:
    with peers.together():
        keys, order, counts = group_by_owner(keys, kind, peers.size)
    route = Route(counts, *peers.exchange_counts([counts]))
    return peers.send_keys(keys, route), {
        name: peers.send(rows[order], route) for name, rows in columns.items()
    }
