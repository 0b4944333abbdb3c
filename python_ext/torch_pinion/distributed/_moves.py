"""Sends keys and their rows to the ranks that own them."""

import torch
from torch import Tensor

from .. import _C
from .._keys.key_types import Encoded, KeyType
from ._channel import Channel
from ._exchange import attempt, result_of
from ._lookup import Lookup

_MOVE = -(2**42)  # a call


def spread(
    channel: Channel, keys: Encoded, key_type: KeyType, columns: dict[str, Tensor]
) -> tuple[Encoded, dict[str, Tensor]]:
    """Returns this rank's, on the CPU, in the order of their senders. All give one key type."""
    peers, like = channel.ids(), torch.empty(0, dtype=torch.uint8, device="cpu")
    inputs = attempt(
        lambda: _C.ShardInputs.of_keys(keys.native_query, key_type.kind, _C.Asks.EACH, 0, like)
    )
    lookup = Lookup(channel, peers, _MOVE, inputs)
    places, counts = lookup.route.picks, lookup.route.counts
    own, _ = lookup.read_requests(result_of(inputs)).ids().encode(_C.KeyType(*key_type))
    order = torch.empty_like(places).index_copy_(0, places, torch.arange(len(places), device="cpu"))
    return Encoded.of(own), {
        name: peers.send(rows.detach().index_select(0, order.to(rows.device)), counts)
        for name, rows in columns.items()
    }
