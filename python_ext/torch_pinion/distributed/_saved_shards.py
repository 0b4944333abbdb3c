"""The `state_dict` of a sharded embedding."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _C
from .._keys.key_types import Encoded, KeyType
from ..nn._checkpoints import FIELDS, complete, lenders, split
from ..nn._parts import collected
from ..nn._table import Settings
from ..nn._weight import load_weight
from ._columns import in_one_type, joined, key_columns, kind_entry, kind_in, own_part, to_owners
from ._exchange import Peers
from ._lookup import check_initializers
from ._moves import spread
from ._saved_state import Entries, OptimizerStates


class Saver(OptimizerStates):
    """Saves and loads one sharded module. Every rank must make the same calls."""

    def entries(self, module: Any) -> Entries:
        self.settle(module)
        peers, own = module._channel.ids(), module._table.core.fields()
        check_initializers(peers.gather(own["initializer"].tolist()))
        own["weight"] = module._table.core.rows(differentiable=False)[0]
        key_type = KeyType.of(module._table.core.key_type())
        lists = [
            _keys_in(own, *names, key_type)
            for names in (("keys", "key_text"), ("waiting_keys", "waiting_text"))
        ]
        (keys, waiting), key_type = in_one_type(peers, lists, key_type)
        entries: Entries = {
            name: joined(peers, own[name])
            for name in ("weight", "ages", "waiting_counts", "clock", "carries")
        }
        entries["keys"], entries["key_text"] = key_columns(peers, keys)
        entries["waiting_keys"], entries["waiting_text"] = key_columns(peers, waiting)
        entries |= {"key_kind": kind_entry(key_type)}
        lenders[entries["key_kind"]] = weakref.ref(module), None
        return {name: entries.get(name, own[name]) for name in ("weight", *FIELDS)}

    def gather(self, module: Any, rank: int) -> Entries | None:
        peers = module._channel.ids()
        ranks = dist.get_process_group_ranks(peers.group)
        if len(set(given := peers.gather(rank))) > 1 or rank not in ranks:
            raise ValueError(f"gather: every rank must name the same one of {ranks}, not {given}")
        place = ranks.index(rank)
        entries = {name: collected(each, place) for name, each in self.entries(module).items()}
        return entries if place == peers.rank else None

    def load(
        self, module: Any, state_dict: Entries, prefix: str, load: Callable[[Entries], None]
    ) -> None:
        """`load` takes the same dict, with this rank's entries in place of the whole ones."""
        self.read.pop(None, None)
        given, rest = split(state_dict, prefix)
        given, missing = complete(given, module.embedding_dim)
        if missing:
            load(state_dict)  # which names them
            return
        channel = module._channel
        with channel.ids().together():
            given = _as_fields(given)
        own, kind = dict(given), kind_in(given["key_kind"])
        lists = {("keys", "key_text"): ("weight", "ages")[: 1 + ("ages" in given)]}
        lists |= {("waiting_keys", "waiting_text"): ("waiting_counts",)} if "ages" in given else {}
        for (items, text), names in lists.items():
            columns = {name: given[name] for name in names}
            keys, _, rows = to_owners(channel, kind, given[items], given[text], columns)
            no_text = keys.items.new_empty(0, dtype=torch.uint8)
            own |= rows | {items: keys.items, text: no_text if keys.text is None else keys.text}
        if "clock" in given:
            own["clock"] = _own_clock(channel.ids(), given["clock"])
        if "carries" in given:
            numbers = _numbers_in(channel.ids(), given["carries"])
            own["carries"] = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        held = _count(module, own)
        with channel.ids().together():  # a trial, so that no rank loads unless all can
            if own["weight"].shape[1:] != module.weight.shape[1:]:
                raise ValueError(
                    f"its rows have the shape {tuple(own['weight'].shape[1:])}, "
                    f"not ({module.embedding_dim},)"
                )
            _trial_load(module._table.settings, own)
        load(rest | {prefix + name: each for name, each in own.items()})
        module._divide_max_rows(held)
        self.align(module)

    def fill(self, module: Any, keys: Encoded, key_type: KeyType, weight: Tensor) -> None:
        peers = module._channel.ids()
        (keys,), key_type = in_one_type(peers, [keys], key_type)
        keys, rows = spread(module._channel, keys, key_type, {"weight": weight})
        distinct, places = keys.unique()
        given = rows["weight"]
        own = given.new_empty(len(distinct.items), given.size(1)).index_copy_(0, places, given)
        held = _count(module, {"keys": distinct.items})
        with peers.together():
            if len(own) < len(given) and not own[places].view(torch.uint8).equal(
                given.view(torch.uint8)
            ):
                raise ValueError("from_pretrained: two ranks give one id different rows")
            module._table.load(_C.fields_of(distinct.native, key_type.kind) | {"weight": own})
        module._divide_max_rows(held)


def _numbers_in(peers: Peers, column: Any) -> list[int]:
    """All of a short column, on every rank."""
    with peers.together():
        part = own_part(peers, column).tolist()
    return [number for each in peers.gather(part) for number in each]


def _own_clock(peers: Peers, column: Any) -> Tensor:
    """The column has a tick and a number of ids for each rank that saved it."""
    numbers = _numbers_in(peers, column)
    ticks, ids = numbers[::2], numbers[1::2]
    share = ids[peers.rank] if len(ids) == peers.size else sum(ids) // peers.size
    return torch.tensor([max(ticks, default=0), share], device="cpu")


def _count(module: Any, own: Entries) -> list[tuple[int, int]]:
    """Each rank's number of rows, and of ids that wait for one. Refuses too many rows."""
    held: list[tuple[int, int]] = module._channel.ids().gather(
        (len(own["keys"]), len(own.get("waiting_keys", ())))
    )
    total, limit = sum(rows for rows, _ in held), module._table.settings.max_rows
    if limit is not None and total > limit:
        raise ValueError(f"its {total} rows are more than max_rows={limit}")
    return held


def _as_fields(entries: Entries) -> Entries:
    """A local module's entries, with the ids in separate ones."""
    if "ids" not in entries:
        return {"key_text": torch.empty(0, dtype=torch.uint8, device="cpu")} | entries
    without_limits = Settings(
        entries["weight"].size(-1), min_count=2, max_rows=2**31 - 1, eviction="lfu"
    )
    return _trial_load(without_limits, entries) | {"weight": entries["weight"]}


def _trial_load(settings: Settings, entries: Entries) -> Entries:
    rows = torch.empty(entries["weight"].shape, device="meta")
    weight: Any = load_weight(
        settings, {"seed": torch.tensor(0, device="cpu")} | entries | {"weight": rows}, False
    )
    return dict(weight._table.core.fields())


def _keys_in(entries: Entries, items: str, text: str, key_type: KeyType) -> Encoded:
    return Encoded(entries[items], entries[text] if key_type.has_text else None)
