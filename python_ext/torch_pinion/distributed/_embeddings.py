"""Embeddings of which each rank holds the ids that hash to it."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn

from .. import _C, _compat
from .._keys.bags import BagInput, read_bags_or_ids
from .._keys.key_types import Encoded, KeyArray, KeyType
from .._keys.values import read_values
from .._tables.hash_tensor import HashTensor
from ..nn import HashEmbedding, HashEmbeddingBag, _optimizer_state
from ..nn._module import EmbeddingModule
from ..nn._sharing import shard_of, shards
from ._calls import Call, CollectionCall, checksum, refuse_export
from ._channel import Channel, channel_of
from ._exchange import attempt
from ._gradients import watch_gradients
from ._lookup import Lookup
from ._prefetches import Prefetches

Module = TypeVar("Module", bound="ShardedModule")


class ShardedModule(EmbeddingModule):
    """The base class of `ShardedHashEmbedding` and `ShardedHashEmbeddingBag`."""

    # torch.distributed.checkpoint expects each entry of a state_dict to be an attribute.
    key_text = key_kind = ages = waiting_keys = waiting_text = waiting_counts = None
    initializer = clock = carries = None

    _channel: Channel
    _share: tuple[int, int] | None = None  # of max_rows: for rows, and for ids that wait for one
    _has_uneven_shares = False

    def __init__(
        self, embedding_dim: int, group: dist.ProcessGroup | None = None, **options: Any
    ) -> None:
        from ._saved_shards import Saver  # imports torch.distributed.checkpoint, which is slow

        channel = channel_of(group)
        peers = channel.ids()
        with peers.together():
            whole = EmbeddingModule(
                embedding_dim, **{name: options[name] for name in _SHARED if name in options}
            )
            if (total := whole._table.settings.max_rows) is not None and total < peers.size:
                raise ValueError(
                    f"max_rows must be at least the number of ranks, {peers.size}, not {total}"
                )
        own = whole._table.settings._replace(seed=None), whole.weight.dtype, options.get("mode")
        seeds, settings = zip(
            *peers.gather((int(whole._table.core.fields()["seed"]), own)), strict=True
        )
        if len(set(settings)) > 1:
            raise ValueError(
                f"the ranks must give a sharded embedding the same options, not {settings}"
            )
        with peers.together():
            super().__init__(embedding_dim, **options | {"seed": seeds[0]})
        self._channel, self._saver = channel, Saver()
        # The ranks compare `_number` in each call. `exclude_shards` adds the module's name.
        self._serial = self._number = next(channel.numbers)
        self._prefetches: dict[int, Prefetches] = collections.defaultdict(Prefetches)  # by call
        self._divide_max_rows([(0, 0)] * peers.size)
        watch_gradients()

    def _divide_max_rows(self, held: Sequence[Sequence[int]]) -> None:
        """`held` has each rank's number of rows, and of ids that wait for one."""
        if (total := self._table.settings.max_rows) is not None and len(held) > 1:
            rows, waiting = (_shares(total, [each[i] for each in held]) for i in range(2))
            self._share = rows[self._channel.rank], waiting[self._channel.rank]
            self._has_uneven_shares = not rows == waiting == _shares(total, [0] * len(held))
        self._note_table()

    def _note_table(self) -> None:
        shards[self.weight] = weakref.ref(self)
        if self._share is not None:
            self._table.core.set_share(*self._share)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight":
            self._note_table()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._serial = self._number = hash((self._number,))  # a copy is another table
        self._note_table()

    def _apply(self: Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Module:
        super()._apply(fn, recurse)
        self._note_table()
        return self

    @classmethod
    def from_pretrained(
        cls: type[Module], keys: Any, weight: Any, freeze: bool = True, **options: Any
    ) -> Module:
        """Each rank gives any part of the rows, or none, and they are copied to their owners.

        Several ranks may give an id, if they give it the same row.
        """
        with channel_of(options.get("group")).ids().together():
            rows = read_values(
                weight, options.pop("dtype", None), options.pop("device", None)
            ).detach()
            ids = EmbeddingModule.from_pretrained(keys, rows)._table.keys()
        module = cls(rows.size(1), device=rows.device, dtype=rows.dtype, **options)
        module._saver.fill(module, *ids, rows)
        module.weight.requires_grad_(not freeze)
        module.growing = not freeze
        return module

    # Lookups

    def _can_trace(self) -> bool:
        return False

    def _call(self, read: Callable[[], tuple[Any, BagInput | None]]) -> Call:
        return Call([self], lambda: [self._feature(*read())])

    _collection_call = CollectionCall

    @_compat.never_traced
    def _look_up(self, read: Callable[[], tuple[Any, BagInput | None]], has_bags: bool) -> Tensor:
        refuse_export()
        if self._channel.size == 1:
            self._saver.settle(self, changes=self.training)
            return self._embed(*read())
        out, shape = self._call(read).run()
        return out if has_bags or len(shape) == 1 else out.view(*shape, self.embedding_dim)

    @_compat.never_traced
    def erase(self, ids: Any) -> Tensor:
        """Removes the ids that any rank passes. Returns which of this rank's ids had a row."""
        self._saver.settle(self, changes=True)
        peers, asks = self._channel.ids(), _C.Asks.PRESENCE
        inputs = attempt(
            lambda: _C.ShardInputs.of_features([self._feature(ids, None)], False, asks)
        )

        def find(replies: _C.Replies, exchange: Callable[[], None]) -> None:
            replies.reply(None, self._own_table().core.find(replies.ids(), None) >= 0)
            exchange()

        replies, _ = Lookup(self._channel, peers, ~self._number, inputs).answer(inputs, find)
        with peers.together():
            self._table.erase(replies.ids())
        self._even_shares()
        return replies.found().to(self.weight.device)

    @_compat.never_traced
    def expire(self, idle_calls: int) -> int:
        """Every rank must call it, with one number. Returns how many ids all ranks have erased."""
        self._saver.settle(self, changes=True)
        peers = self._channel.ids()
        if len(set(given := peers.gather(repr(idle_calls)))) > 1:
            raise ValueError(f"expire: every rank must give the same idle_calls, not {given}")
        with peers.together():
            count = super().expire(idle_calls)
        self._even_shares()
        return int(sum(peers.gather(count)))

    def _even_shares(self) -> None:
        if self._has_uneven_shares:
            own = self._table.core.fields()
            held = len(own["keys"]), len(own["waiting_keys"])
            self._divide_max_rows(self._channel.ids().gather(held))

    @_compat.never_traced
    def gather(self, rank: int = 0) -> Any:
        """Returns a local module with all the ids and their rows on that rank, and else None.

        Every rank must call it. `rank` is as `torch.distributed.get_rank()` gives it.
        """
        entries = self._saver.gather(self, rank)
        if entries is None:
            return None
        settings = self._table.settings._asdict()
        options = {"padding_idx": self.padding_idx, "sparse": self.sparse}
        options |= {"device": self.weight.device, "dtype": self.weight.dtype}
        local = self._new_local(settings.pop("width"), **settings, **options)
        local.load_state_dict(entries)
        local.weight.requires_grad_(self.weight.requires_grad)
        local.growing = self.growing
        return local.train(self.training)

    def _new_local(self, embedding_dim: int, **options: Any) -> EmbeddingModule:
        raise NotImplementedError

    def find(self, ids: Any) -> Tensor:
        """Returns each id's row of this rank's `weight`, or -1."""
        self._saver.settle(self)
        return super().find(ids)

    def update(self, ids: Any, rows: Any) -> None:
        """Not supported: rows reach their owners by `from_pretrained` or a checkpoint."""
        raise NotImplementedError(
            "a sharded embedding takes rows only by from_pretrained() or from a checkpoint"
        )

    def follow(self, other: EmbeddingModule) -> None:
        """Takes the ids of the other's shard on this rank. Both must be sharded over one group."""
        if not isinstance(other, ShardedModule) or other._channel is not self._channel:
            raise ValueError(
                "a sharded embedding can follow only one that is sharded over its group"
            )
        for module in (self, other):
            module._saver.settle(module, changes=True)
        super().follow(other)
        if self._table.settings.max_rows == other._table.settings.max_rows:
            self._share, self._has_uneven_shares = other._share, other._has_uneven_shares
            self._note_table()

    def reset_parameters(self) -> None:
        self._saver.settle(self, changes=True)
        super().reset_parameters()
        self._divide_max_rows([(0, 0)] * self._channel.size)

    def keys(self) -> KeyArray:
        """Returns the ids of this rank's rows."""
        self._saver.settle(self)
        return super().keys()

    def table(self) -> HashTensor:
        """Returns a copy of this rank's ids and rows."""
        self._saver.settle(self)
        return super().table()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, shard {self._channel.rank} of {self._channel.size}"

    # Checkpoints. The first two are what `OptimizerStates` asks of a shard.

    def _own_keys(self) -> tuple[Encoded, KeyType]:
        self._table.core.mark_checkpoint()
        return self._table.keys()

    def _state_by_row(self, optimizer: Any, group: dict[str, Any]) -> dict[str, Tensor]:
        with self._table.held():
            arrival = _C.Arrival.FIRST_ROWS
            return _optimizer_state.attach(optimizer, self.weight, self._table, group, arrival)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update(
            {prefix + name: entry for name, entry in self._saver.entries(self).items()}
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        load = super()._load_from_state_dict
        try:
            self._saver.load(self, state_dict, prefix, lambda own: load(own, prefix, *others))
        except (TypeError, ValueError) as error:
            others[-1].append(f"cannot load '{prefix}weight': {error}")


_SHARED = ("dtype", "seed", "init_std", "min_count", "max_rows", "eviction")


def _shares(total: int, held: list[int]) -> list[int]:
    """As equal as they can be, if each rank is to keep what it holds."""
    shares, ranks = list(held), list(range(len(held)))
    for rank in sorted(ranks, key=held.__getitem__, reverse=True) if sum(held) <= total else ():
        if held[rank] > total // len(ranks):
            total -= held[rank]
            ranks.remove(rank)
    for place, rank in enumerate(ranks):
        shares[rank] = total // len(ranks) + (place < total % len(ranks))
    return shares


class ShardedHashEmbedding(ShardedModule, HashEmbedding):
    """A `HashEmbedding` whose rows are spread over the ranks of a group. It takes the same options.

    Every rank makes the same calls in the same order, and backpropagates through each result.
    Gradients are averaged over the ranks. `weight`, `keys`, `table` and `stats` are this rank's.

    Args:
        embedding_dim: The width of a row.
        group: By default, all ranks. It only selects the ranks: exchanges use private groups.
    """

    def _rows_of(self, ids: Any) -> Tensor:
        return self._look_up(lambda: (ids, None), False)

    @_compat.never_traced
    def prefetch(self, ids: Any) -> None:
        """Starts the exchange of ids for a later call with them. It admits and counts nothing.

        An error in the ids is raised by that call.
        """
        self._call(lambda: (ids.values() if _is_jagged(ids) else ids, None)).prefetch()

    def _new_local(self, embedding_dim: int, **options: Any) -> HashEmbedding:
        return HashEmbedding(embedding_dim, **options)


def _is_jagged(ids: Any) -> bool:
    return isinstance(ids, Tensor) and ids.is_nested


class ShardedHashEmbeddingBag(ShardedModule, HashEmbeddingBag):
    """Like `ShardedHashEmbedding`, for bags. `mode` and `include_last_offset` are keyword-only."""

    def _pool(self, ids: Any, offsets: Any, weights: Any) -> Tensor:
        return self._look_up(lambda: self._read_bags(ids, offsets, weights), True)

    @_compat.never_traced
    def prefetch(self, ids: Any, offsets: Any = None, per_sample_weights: Any = None) -> None:
        """As `ShardedHashEmbedding.prefetch`, with the arguments of the later call.

        Flat ids may come without their offsets, but then the owners cannot send partial sums.
        """

        def read() -> tuple[Any, BagInput | None]:
            if offsets is None:
                flat, bounds = read_bags_or_ids(ids)
                if bounds is None and len((flat := self._read(flat)).shape) == 1:
                    return flat, BagInput(None, True, None, self._is_mean())
            return self._read_bags(ids, offsets, per_sample_weights)

        Call([self], lambda: [self._feature(*read())], ()).prefetch()

    def _new_local(self, embedding_dim: int, **options: Any) -> HashEmbeddingBag:
        return HashEmbeddingBag(embedding_dim, self.mode, self.include_last_offset, **options)


def exclude_shards(model: nn.Module) -> set[nn.Parameter]:
    """Makes DDP skip the model's shards, and returns them for `fully_shard(ignored_params=)`.

    Call it on the module that you then wrap.
    """
    from .._compat.distributed import hide_from_ddp

    for name, module in model.named_modules():
        if isinstance(module, ShardedModule):
            module._number = hash((module._serial, checksum(name)))
    own = {parameter for parameter in model.parameters() if shard_of(parameter) is not None}
    named = model.named_parameters(remove_duplicate=False)
    hide_from_ddp(model, [name for name, parameter in named if parameter in own])
    return own
