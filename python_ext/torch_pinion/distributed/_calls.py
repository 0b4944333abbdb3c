"""A call of sharded embeddings: of one module, or of the bags of a collection."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C, _compat
from ..nn import _features
from ..nn._weight import table_of
from ._exchange import attempt, result_of
from ._lookup import Inputs
from ._prefetches import Prefetches

Read = Callable[[], list[Any]]
"""Returns a feature for each module. Its errors are raised on every rank."""


def checksum(*names: str) -> int:
    """Unlike `hash`, it is the same in every process."""
    return zlib.crc32("\0".join(names).encode(errors="surrogatepass"))


def refuse_export() -> None:
    if _compat.is_recording_a_program():
        raise RuntimeError("a sharded embedding cannot be exported. Export what gather() returns")


class Call:
    """The modules have one channel. One may come several times, but no two share a table."""

    def __init__(
        self, modules: Sequence[Any], read: Read, names: Sequence[str] | None = None
    ) -> None:
        """With `names`, the features are read as a collection's columns are."""
        self._modules, self._read, self._is_collection = modules, read, names is not None
        self._channel = modules[0]._channel
        self._number = hash((checksum(*names or ()), *[module._number for module in modules]))

    def _checked_features(self) -> list[Any]:
        features = self._read()
        for module, feature in zip(self._modules, features, strict=True):
            if table_of(feature[1]) is not module._table:
                raise RuntimeError(
                    "the weight of this shard has been replaced. For FSDP2, pass "
                    "ignored_params=torch_pinion.distributed.exclude_shards(model)"
                )
        return features

    def _inputs(self) -> Inputs:
        read, kind = self._checked_features, self._is_collection
        return attempt(lambda: _C.ShardInputs.of_features(read(), kind, _C.Asks.ROWS))

    def _prefetches(self) -> Prefetches:
        own: Prefetches = self._modules[0]._prefetches[self._number]
        return own

    def prefetch(self) -> None:
        if self._channel.size > 1:
            self._prefetches().start(self._channel, self._number, self._inputs())

    def run(self) -> tuple[Tensor, Sequence[int]]:
        """Returns a matrix, and the shape of the first feature's ids."""
        channel = self._channel
        for module in self._modules:
            module._saver.settle(module, changes=module.training)
        inputs = self._inputs()
        lookup, replies, (served, retyped) = self._prefetches().answer(
            channel, self._number, inputs, _C.Replies.serve
        )
        for module in self._modules if retyped else ():
            module._table.note_type()
        own = result_of(inputs)
        return lookup.pool(replies, served, own.learned_weights(), channel.size), own.shape


class CollectionCall:
    """The bags that can share their exchanges do so. Any others are called before or after them."""

    def __init__(
        self, bags: list[Any], names: Sequence[str], read_columns: Callable[[], list[Any]]
    ) -> None:
        self._bags, self._names, self._read_columns = bags, names, read_columns
        self._channel = channel = next(bag._channel for bag in bags if bag._channel is not None)
        users: dict[Any, Any] = {}
        self._joint = [
            place
            for place, bag in enumerate(bags)
            if bag._channel is channel
            and _features.is_plain(bag)
            and users.setdefault(bag._table, bag) is bag
        ]

    def _parts(self, places: list[int], columns: list[Any]) -> tuple[list[Any], ...]:
        return tuple([each[at] for at in places] for each in (self._bags, columns, self._names))

    def _call(self, read_columns: Callable[[], list[Any]]) -> Call:
        bags, joint = self._bags, self._joint
        if len(joint) == len(bags):
            return Call(
                bags, lambda: _features.read(bags, read_columns(), self._names), self._names
            )
        own = [bags[place] for place in joint]
        return Call(own, lambda: _features.read(*self._parts(joint, read_columns())), self._names)

    def prefetch(self) -> None:
        if self._joint:
            self._call(self._read_columns).prefetch()

    def run(self) -> Tensor:
        refuse_export()
        bags = self._bags
        if len(self._joint) == len(bags) and self._channel.size > 1:
            return self._call(self._read_columns).run()[0]
        if self._channel.size == 1:
            for bag in bags:
                bag._saver.settle(bag, changes=bag.training) if bag._channel else None
            return _features.look_up(bags, self._read_columns(), self._names)
        local = [place for place, bag in enumerate(bags) if bag._channel is None]
        later = sorted(set(range(len(bags))) - {*self._joint, *local})
        columns: list[Any] = []
        results: dict[int, Tensor] = {}

        def keep(places: list[int], values: Tensor) -> None:
            widths = [bags[place].embedding_dim for place in places]
            results.update(zip(places, values.split(widths, 1), strict=True))

        def start() -> list[Any]:
            columns.extend(self._read_columns())
            _features.arguments_of(bags, columns, self._names)  # checks all before any changes
            if local:
                keep(local, _features.look_up(*self._parts(local, columns)))
            return columns

        if self._joint:
            keep(self._joint, self._call(start).run()[0])
        else:
            with self._channel.ids().together():
                start()
        if later:
            keep(later, _features.look_up(*self._parts(later, columns)))
        return torch.cat([results[place] for place in range(len(bags))], 1)
