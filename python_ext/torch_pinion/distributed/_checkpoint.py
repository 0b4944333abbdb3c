"""The saved form of a sharded table: whole columns, split evenly over the current ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load

from .._keys.key_types import Encoded, KeyType
from ._channel import Channel
from ._columns import empty_column, joined, key_columns, own_part, to_owners
from ._exchange import Peers

VERSION = 2
# It starts `kind`. A table could not load a checkpoint of version 1 if it had another entry for it.
TRAINABLE = "trainable "

State = dict[str, Any]


def to_state(peers: Peers, keys: Encoded, kind: str, values: Tensor) -> State:
    """The state holds copies, as `checkpoint.load` writes into it and may fail half way."""
    items, text = key_columns(peers, keys)
    kind = TRAINABLE * values.requires_grad + kind
    state = {"version": VERSION, "kind": kind, "keys": items, "values": joined(peers, values)}
    return state if keys.text is None else state | {"text": text}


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


def from_state(channel: Channel, state: State) -> tuple[Encoded, KeyType, Tensor]:
    """The keys that this rank owns, and their rows."""
    peers, items, text = channel.ids(), state.get("keys"), state.get("text")
    with peers.together():
        if (version := state.get("version")) not in (1, VERSION):
            raise ValueError(
                f"the saved table has format {version!r}, and this Pinion reads up to {VERSION}; "
                "a later format needs a later release"
            )
    kind = str(state.get("kind")).removeprefix(TRAINABLE)
    try:
        if version == 1 and text is not None:
            items = _ends_of_version_1(peers, items)
        keys, key_type, rows = to_owners(
            channel, kind, items, text, {"values": state.get("values")}
        )
    except ValueError as error:
        raise ValueError(f"cannot load the table: {error}") from None
    return keys, key_type, rows["values"]


def _ends_of_version_1(peers: Peers, lengths: Any) -> Tensor:
    with peers.together():
        own = own_part(peers, lengths).to(torch.int64)
    return joined(peers, own.cumsum(0) + sum(peers.gather(int(own.sum()))[: peers.rank]))
