"""The input distribution of a sharded lookup: each rank sends its ids to their owners."""

import concurrent.futures
import struct
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._keys.column import Column, concatenate
from .._keys.key_types import BITS, Encoded, KeyType, encode_keys
from ._channel import Channel
from ._exchange import Peers, Route, lengths_of

MAX_PREFETCHED = 8

# The number of ids and the bytes of their text; their kind and dtype; and the kind and device type
# of the sender's shard.
_HEADER = struct.Struct("<qq16s24s16s16s")


class Batch(NamedTuple):
    """A vector of ids on the CPU. `valid` is false for a null."""

    keys: Encoded
    kind: str
    shape: tuple[int, ...]

    @staticmethod
    def of(ids: Column) -> "Batch":
        ids = ids._replace(runs=[run._replace(values=run.values.cpu()) for run in ids.runs])
        (items, text, _), (kind, _) = encode_keys(ids)
        if items.is_floating_point() and items.itemsize < 4:  # NumPy cannot concatenate all these
            items = items.float()
        valid = None if ids.null is None else ~ids.null.reshape(-1)
        return Batch(Encoded(items.reshape(-1), text, valid), kind, tuple(ids.shape))

    def copy(self) -> "Batch":
        items, text, valid = self.keys
        return self._replace(
            keys=Encoded(items.clone(), None if text is None else text.clone(), valid)
        )

    def has_ids_of(self, other: "Batch") -> bool:
        return self.kind == other.kind and all(map(_same, self.keys, other.keys))


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None or one.dtype != other.dtype:
        return one is other
    return one.view(BITS[one.itemsize]).equal(other.view(BITS[one.itemsize]))


class Shard(NamedTuple):
    """The facts about this rank's shard that the input distribution needs."""

    number: int  # of the module
    kind: str  # of its keys; empty if it still accepts any kind
    device_type: str
    min_count: int


class DistributedIds(NamedTuple):
    route: Route  # of the ids
    picks: (
        Tensor  # for each of this rank's ids, the position of its row among those returned, or -1
    )
    received: Column  # the ids that this rank owns, from all ranks
    occurrences: Tensor | None  # of those ids, if admission depends on them
    device_type: str  # of the shards; "mixed" if they differ


def send_ids(peers: Peers, shard: Shard, batch: Batch | Exception) -> DistributedIds:
    """Two exchanges: the sizes, and then the ids."""
    try:
        if isinstance(batch, Exception):
            raise batch
        routed = _C.route(batch.keys.native_query, batch.kind, peers.size)
    except Exception as error:
        peers.exchange_status(shard.number, error, [bytes(_HEADER.size)] * peers.size)
        raise

    items, text, counts = routed.distinct.items, routed.distinct.text, routed.counts
    # A message has the ids, or their lengths; then their occurrences; and then their text.
    count_dtype = torch.uint8 if shard.min_count < 256 else torch.int32
    columns = [items if text is None else lengths_of(items)]
    columns += [routed.occurrences.clamp_(max=shard.min_count).to(count_dtype)] * (
        shard.min_count > 1
    )
    sizes = [0 if text is None else int(part.sum()) for part in columns[0].split(counts)]
    parts = [column.split(counts) for column in columns] + (
        [] if text is None else [text.split(sizes)]
    )
    names = [
        each.encode()
        for each in (batch.kind * (len(items) > 0), str(items.dtype), shard.kind, shard.device_type)
    ]
    notes = [_HEADER.pack(*own, *names) for own in zip(counts, sizes, strict=True)]
    headers = [_Header.of(note) for note in peers.exchange_status(shard.number, None, notes)]
    _check_one_category([name for header in headers for name in (header.kind, header.shard_kind)])

    count_bytes = count_dtype.itemsize * (shard.min_count > 1)
    layouts = [[h.ids * h.dtype.itemsize, h.ids * count_bytes, h.text_bytes] for h in headers]
    sent = [
        count * (items.itemsize + count_bytes) + size
        for count, size in zip(counts, sizes, strict=True)
    ]
    pieces = [
        piece.view(torch.uint8) for own in zip(*parts, strict=True) for piece in own if len(piece)
    ]
    message = torch.cat([torch.empty(0, dtype=torch.uint8, device="cpu"), *pieces])
    received = peers.send(message, Route(sent, list(map(sum, layouts))))
    fields = received.split([size for layout in layouts for size in layout])

    device_types = {header.device_type for header in headers}
    return DistributedIds(
        Route(counts, [header.ids for header in headers]),
        routed.picks,
        _joined(headers, fields[0::3], fields[2::3]),
        torch.cat(fields[1::3]).view(count_dtype).long() if count_bytes else None,
        device_types.pop() if len(device_types) == 1 else "mixed",
    )


class _Header(NamedTuple):
    ids: int
    text_bytes: int
    kind: str
    dtype: torch.dtype
    shard_kind: str
    device_type: str

    @staticmethod
    def of(note: bytes) -> "_Header":
        count, size, *names = _HEADER.unpack(note)
        kind, dtype, *shard = (name.rstrip(b"\0").decode() for name in names)
        return _Header(count, size, kind, getattr(torch, dtype.removeprefix("torch.")), *shard)


def _check_one_category(kinds: list[str]) -> None:
    categories = sorted({kind.partition("[")[0] for kind in kinds if kind})
    if len(categories) > 1:
        first, second = map(_C.describe_category, categories[:2])
        raise TypeError(
            f"an embedding's ids must be of one kind on all ranks, not {first} and {second}"
        )


def _joined(headers: list[_Header], items: Any, texts: Any) -> Column:
    types = {rank: KeyType(h.kind, h.dtype) for rank, h in enumerate(headers) if h.ids > 0}
    if not types:
        return Column(None, (0,), [])
    if len(set(types.values())) > 1:  # numbers or times, of different dtypes or units
        return concatenate(
            [
                own.column(Encoded(items[rank].clone().view(own.dtype)))
                for rank, own in types.items()
            ]
        )
    key_type = next(iter(types.values()))
    joined = torch.cat(items).view(key_type.dtype)
    return key_type.column(
        Encoded(joined.cumsum(0), torch.cat(texts)) if key_type.has_text else Encoded(joined)
    )


class Prefetches:
    """The prefetched input distributions. Every rank has the same number of them."""

    def __init__(self) -> None:
        self._started: deque[
            tuple[Batch | Exception, concurrent.futures.Future[DistributedIds]]
        ] = deque(maxlen=MAX_PREFETCHED)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Prefetches":
        return Prefetches()

    def start(self, channel: Channel, shard: Shard, batch: Batch | Exception) -> None:
        own = batch if isinstance(batch, Exception) else batch.copy()
        self._started.append((own, channel.start(lambda peers: send_ids(peers, shard, own))))

    def take(self, channel: Channel, shard: Shard, batch: Batch | Exception) -> DistributedIds:
        """The earliest prefetch that matches the batch on every rank, or else a new exchange."""
        if self._started:
            matches = bytes(
                isinstance(batch, Batch)
                and isinstance(own, Batch)
                and own.has_ids_of(batch)
                and future.exception() is None
                for own, future in self._started
            ).ljust(MAX_PREFETCHED, b"\0")
            statuses = channel.rows("cpu").exchange_status(
                shard.number, None, [matches] * channel.size
            )
            for index, each in enumerate(zip(*statuses, strict=True)):
                if all(each):
                    return [self._started.popleft() for _ in range(index + 1)][-1][1].result()
        return send_ids(channel.ids(), shard, batch)
