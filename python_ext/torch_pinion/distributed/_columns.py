"""Moves keys and rows between their owning ranks and saved columns, which are split evenly.

The columns are those of a local embedding's `state_dict`, so either kind of module loads both.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from .. import _C
from .._keys.column import NUMBER
from .._keys.key_types import Encoded, KeyType, encode_keys
from ..nn._parts import ONE_PART, live_meshes
from ._channel import Channel
from ._exchange import Peers
from ._moves import spread


def joined(peers: Peers, rows: Tensor) -> DTensor:
    """A copy of all ranks' rows, concatenated in rank order and split evenly as a `DTensor`."""
    total = sum(peers.gather(len(rows)))
    return _as_column(peers, peers.resplit(rows, _share(peers, total)), total)


def empty_column(peers: Peers, saved: TensorStorageMetadata) -> DTensor:
    shape = _share(peers, saved.size[0]), *saved.size[1:]
    share = torch.empty(shape, dtype=saved.properties.dtype, device="cpu")
    return _as_column(peers, share, saved.size[0])


def _share(peers: Peers, total: int) -> int:
    """This rank's number of rows when split as by `torch.chunk`, which `Shard` requires."""
    most = -(-total // peers.size)
    return max(0, min(most, total - most * peers.rank))


def _as_column(peers: Peers, share: Tensor, total: int) -> DTensor:
    whole = torch.empty((total, *share.shape[1:]), device="meta")
    mesh = DeviceMesh.from_group(peers.group, "cpu")
    live_meshes[mesh] = peers
    return DTensor.from_local(share, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())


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


def own_part(peers: Peers, column: Any) -> Tensor:
    """This rank's even share of a column. A plain tensor is the whole column, on every rank."""
    if not isinstance(column, Tensor) or column.dim() == 0:
        raise ValueError("an entry is not a tensor of rows")
    if not isinstance(column, DTensor):
        size = -(-len(column) // peers.size)
        return column.detach()[size * peers.rank : size * (peers.rank + 1)].cpu()
    mesh = column.device_mesh
    if (place := (*(mesh.get_coordinate() or ()), mesh.size())) != (peers.rank, peers.size):
        raise ValueError(
            f"it is the part of rank {place[0]} of {place[-1]}, and this is rank {peers.rank} of "
            f"{peers.size}. {ONE_PART}"
        )
    return column.to_local().detach().cpu()


def to_owners(
    channel: Channel, kind: str, items: Any, text: Any, columns: dict[str, Any]
) -> tuple[Encoded, KeyType, dict[str, Tensor]]:
    """This rank's keys and their rows of the columns, in the saved order."""
    peers = channel.ids()
    with peers.together():
        if not _C.is_kind(kind):
            raise ValueError(f"it is damaged: {kind!r} is no kind of key")
        own = own_part(peers, items)
        keys, key_type = Encoded(own), KeyType(kind, own.dtype)
        own_text = own_part(peers, text) if key_type.has_text else None
        rows = {column: own_part(peers, whole) for column, whole in columns.items()}
        if own.dim() != 1 or any(len(each) != len(own) for each in rows.values()):
            raise ValueError(f"it is damaged: its keys and {list(rows)} differ in number")
        if own_text is not None and (own.dtype, own_text.dtype) != (torch.int64, torch.uint8):
            raise ValueError("it is damaged: its keys are not strings")
    if own_text is not None:
        lasts = peers.gather(own[-1:].tolist())
        ends = [0, *(end for last in lasts for end in last)]
        if ends != sorted(ends) or ends[-1] != len(text):
            raise ValueError("it is damaged: its keys and their text do not match")
        start, end = (ends[min(rank, len(ends) - 1)] for rank in (peers.rank, peers.rank + 1))
        keys = Encoded(own - start, peers.resplit(own_text, end - start))
    keys, rows = spread(channel, keys, key_type, rows)
    return keys, key_type, rows


def kind_in(entry: Tensor) -> str:
    return bytes(entry.tolist()).decode(errors="replace")
