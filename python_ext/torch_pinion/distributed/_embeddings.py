"""Embeddings of which each rank holds the ids that hash to it."""

from __future__ import annotations

import contextlib
import functools
import weakref
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _C, _compat
from .._keys.bags import BagInput, read_bags
from .._keys.column import NUMBER
from .._keys.key_types import KeyArray
from .._keys.values import read_values
from .._tables.hash_tensor import HashTensor
from ..nn import HashEmbedding, HashEmbeddingBag
from ..nn._module import EmbeddingModule
from ..nn._optimizer_state import tables_in
from ..nn._weight import table_of
from ._channel import channel_of
from ._input_dist import Batch, Prefetches, Shard, send_ids
from ._output_dist import Lookup

Module = TypeVar("Module", bound="ShardedModule")


class ShardedModule(EmbeddingModule):
    """The base class of `ShardedHashEmbedding` and `ShardedHashEmbeddingBag`."""

    # torch.distributed.checkpoint expects each entry of a state_dict to be an attribute.
    key_text = key_kind = ages = waiting_keys = waiting_text = waiting_counts = initializer = None

    def __init__(
        self, embedding_dim: int, group: dist.ProcessGroup | None = None, **options: Any
    ) -> None:
        from ._saved_shards import Saver  # imports torch.distributed.checkpoint, which is slow

        channel = channel_of(group)
        peers, total = channel.ids(), options.get("max_rows")
        with peers.together():
            whole = EmbeddingModule(
                embedding_dim, **{name: options[name] for name in _SHARED if name in options}
            )
            if total is not None and total < peers.size:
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
        if total is not None:
            options["max_rows"] = total // peers.size + (peers.rank < total % peers.size)
        with peers.together():
            super().__init__(embedding_dim, **options | {"seed": seeds[0]})
        self._is_shard = peers.size > 1
        self._channel, self._number, self._calls = channel, channel.modules, 0
        channel.modules += 1
        self._prefetches, self._saver = Prefetches(), Saver()
        self._note_table()
        _watch_scalers()

    def _note_table(self) -> None:
        self._table.shard = weakref.ref(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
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
        peers = channel_of(options.get("group")).ids()
        with peers.together():
            rows = read_values(
                weight, options.pop("dtype", None), options.pop("device", None)
            ).detach()
            batch = Batch.of(EmbeddingModule.from_pretrained(keys, rows)._read(keys))
        module = cls(rows.size(1), device=rows.device, dtype=rows.dtype, **options)
        module._saver.fill(module, batch, rows)
        module.weight.requires_grad_(not freeze)
        module.growing = not freeze
        return module

    def _shard(self) -> Shard:
        kind = self._table.key_type.kind
        is_open = kind == NUMBER and len(self.weight) == 0
        return Shard(
            self._number,
            "" if is_open else kind,
            self.weight.device.type,
            self._table.settings.min_count,
        )

    def _batch(self, read: Callable[[], Any]) -> Batch | Exception:
        try:
            ids = self._read(read())
            nulls = _C.nulls_of(ids.native, self._native_padding())
            return Batch.of(ids._replace(null=None if nulls is None else nulls.cpu()))
        except Exception as error:
            return error

    def _flat(self, ids: Any) -> Any:
        return ids

    @_compat.never_traced
    def prefetch(self, ids: Any) -> None:
        """Starts the exchange of ids for a later call with them. It admits and counts nothing.

        An error in the ids is raised by that call.
        """
        if self._is_shard:
            self._prefetches.start(
                self._channel, self._shard(), self._batch(lambda: self._flat(ids))
            )

    @_compat.never_traced
    def _look_up(self, read: Callable[[], tuple[Any, BagInput | None]]) -> Tensor:
        if table_of(self.weight) is not self._table:
            raise RuntimeError(
                "the weight of this shard has been replaced. For FSDP2, pass "
                "ignored_params=torch_pinion.distributed.exclude_shards(model)"
            )
        self._saver.settle(self, changes=self.training)
        if not self._is_shard:
            return self._embed(*read())
        bags = None

        def read_ids() -> Any:
            nonlocal bags
            ids, bags = read()
            return ids

        batch = self._batch(read_ids)
        inputs = self._prefetches.take(self._channel, self._shard(), batch)
        assert isinstance(batch, Batch)  # or take() has raised
        learns = torch.is_grad_enabled() and self.weight.requires_grad
        mode = self.training, self.growing, learns, self.weight.dtype, getattr(self, "mode", None)
        self._calls += 1
        call = zlib.crc32(repr((self._number, self._calls, mode)).encode())
        admits = self.training and self.growing and self.weight.requires_grad
        admits = admits and self._table.settings.min_count == 1
        peers = self._channel.rows(inputs.device_type)
        out = Lookup(peers, inputs, call, self.weight, self.sparse).run(
            functools.partial(self._embed, inputs.received, None),
            batch.shape,
            bags,
            may_miss=not admits or _compat.in_backward(),
        )
        return out if bags is not None else out.view(*batch.shape, self.embedding_dim)

    @_compat.never_traced
    def erase(self, ids: Any) -> Tensor:
        """Removes the ids that any rank passes. Returns which of this rank's ids had a row."""
        self._saver.settle(self, changes=True)
        peers, batch = self._channel.ids(), self._batch(lambda: ids)
        inputs = send_ids(peers, self._shard()._replace(number=~self._number), batch)
        assert isinstance(batch, Batch)
        with peers.together():
            present = super().erase(inputs.received).cpu()
        received = peers.send(present, inputs.route.back())
        padded = torch.cat([received, received.new_zeros(1)])  # for the nulls
        return padded[inputs.picks].view(batch.shape).to(self.weight.device)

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

    def reset_parameters(self) -> None:
        self._saver.settle(self, changes=True)
        super().reset_parameters()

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
        self._note_table()


_SHARED = ("dtype", "seed", "init_std", "min_count", "max_rows")


class ShardedHashEmbedding(ShardedModule, HashEmbedding):
    """A `HashEmbedding` whose rows are spread over the ranks of a group. It takes the same options.

    Every rank makes the same calls in the same order, and backpropagates through each result.
    Gradients are averaged over the ranks. `weight`, `keys`, `table` and `stats` are this rank's.

    Args:
        embedding_dim: The width of a row.
        group: By default, all ranks. It only selects the ranks: exchanges use private groups.
    """

    def _rows_of(self, ids: Any) -> Tensor:
        return self._look_up(lambda: (ids, None))


class ShardedHashEmbeddingBag(ShardedModule, HashEmbeddingBag):
    """Like `ShardedHashEmbedding`, for bags. `mode` and `include_last_offset` are keyword-only."""

    def forward(self, ids: Any, offsets: Any = None, per_sample_weights: Any = None) -> Tensor:
        """Returns a row for each of this rank's bags."""
        return self._look_up(lambda: self._read_bags(ids, offsets, per_sample_weights))

    def _flat(self, ids: Any) -> Any:
        with contextlib.suppress(ValueError):  # a flat list, whose offsets come with the call
            return read_bags(ids)[0]
        return ids


def exclude_shards(model: nn.Module) -> set[nn.Parameter]:
    """Makes DDP skip the model's shards, and returns them for `fully_shard(ignored_params=)`.

    Call it on the module that you then wrap.
    """
    from .._compat.distributed import hide_from_ddp

    shards = {module.weight for module in model.modules() if isinstance(module, ShardedModule)}
    named = model.named_parameters(remove_duplicate=False)
    hide_from_ddp(model, [name for name, parameter in named if parameter in shards])
    return shards


@functools.cache
def _watch_scalers() -> None:
    from .._compat.distributed import after_unscaling

    after_unscaling(_share_overflow)


def _share_overflow(optimizer: torch.optim.Optimizer, flags: list[Tensor]) -> None:
    modules = [table.shard and table.shard() for _, table, _ in tables_in(optimizer)]
    for channel in dict.fromkeys(each._channel for each in modules if each and each._is_shard):
        own = bytes([any(bool(flag) for flag in flags)])
        if b"\1" in channel.rows("cpu").exchange_status(-(2**40), None, [own] * channel.size):
            for flag in flags:
                flag.fill_(1)
