"""The saved form of a sharded table: whole columns, split evenly over the current ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from .. import _C
from .._keys.key_types import Encoded, KeyType
from ._exchange import Peers, lengths_of

VERSION = 1

State = dict[str, Any]


def to_state(peers: Peers, keys: Encoded, kind: str, values: Tensor) -> State:
    """The state holds copies, as `checkpoint.load` writes into it and may fail half way."""
    columns = {"keys": keys.items, "values": values}
    if keys.text is not None:
        columns |= {"keys": lengths_of(keys.items), "text": keys.text}
    state: State = {"version": VERSION, "kind": kind}
    for name, rows in columns.items():
        state[name] = joined(peers, rows)
    return state


def joined(peers: Peers, rows: Tensor) -> DTensor:
    """A copy of all ranks' rows, concatenated in rank order and split evenly as a `DTensor`."""
    total = sum(peers.gather(len(rows)))
    return _as_column(peers, peers.resplit(rows.to(peers.wire), _share(peers, total)), total)


def empty_column(peers: Peers, saved: TensorStorageMetadata) -> DTensor:
    shape = _share(peers, saved.size[0]), *saved.size[1:]
    share = torch.empty(shape, dtype=saved.properties.dtype, device=peers.wire)
    return _as_column(peers, share, saved.size[0])


def read_state(peers: Peers, path: Any, name: str) -> State:
    reader = FileSystemReader(path)
    state: State = {"version": None, "kind": None}
    with peers.together():
        saved = reader.read_metadata().state_dict_metadata
        if f"{name}.kind" not in saved:
            found = [key.removesuffix(".kind") for key in saved if key.endswith(".kind")]
            raise KeyError(f"{path} has no table {name!r}; it has {found}")
    for column in ("keys", "text", "values"):
        if isinstance(entry := saved.get(f"{name}.{column}"), TensorStorageMetadata):
            state[column] = empty_column(peers, entry)
    load({name: state}, storage_reader=reader, process_group=peers.group)
    return state


def from_state(peers: Peers, state: State) -> tuple[Encoded, KeyType, Tensor]:
    """The rows that this rank has read. They have not yet been sent to their owners."""
    with peers.together():
        if (version := state.get("version")) != VERSION:
            raise ValueError(
                f"the saved table has format {version!r}, and this Pinion reads {VERSION}; "
                "a later format needs a later release"
            )
        if not _C.is_kind(str(state.get("kind"))):
            raise ValueError(f"the saved table is damaged: its kind is {state.get('kind')!r}")
        items, values = state["keys"].to_local(), state["values"].to_local()
        key_type = KeyType(state["kind"], items.dtype)
        text = state["text"].to_local() if key_type.has_text else None
        if items.dim() != 1 or len(items) != len(values):
            raise ValueError("the saved table is damaged: its keys and values do not match")
        if text is not None and (text.dtype != torch.uint8 or bool((items < 0).any())):
            raise ValueError("the saved table is damaged: its keys are not strings")
    if text is None:
        return Encoded(items), key_type, values
    size = int(items.sum())
    if sum(peers.gather(size)) != len(state["text"]):
        raise ValueError("the saved table is damaged: its keys and their text do not match")
    return Encoded(items.cumsum(0).cpu(), peers.resplit(text, size).cpu()), key_type, values


def _share(peers: Peers, total: int) -> int:
    """This rank's number of rows when split as by `torch.chunk`, which `Shard` requires."""
    most = -(-total // peers.size)
    return max(0, min(most, total - most * peers.rank))


def _as_column(peers: Peers, share: Tensor, total: int) -> DTensor:
    whole = torch.empty((total, *share.shape[1:]), device="meta")
    mesh = DeviceMesh.from_group(peers.group, share.device.type)
    return DTensor.from_local(share, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
