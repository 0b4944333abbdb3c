"""`HashEmbeddingBagCollection`: many tables in one call."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _compat
from .._keys.bags import starts_with_a_bag
from .._keys.key_types import Encoded
from . import _batches, _configs, _features
from ._bag import HashEmbeddingBag
from ._keyed_tensor import KeyedTensor
from ._named_bags import NamedBags

Collection = TypeVar("Collection", bound="HashEmbeddingBagCollection")


class HashEmbeddingBagCollection(torch.nn.Module):
    """Looks each column of a batch up in its table, and returns the results side by side.

    The result is that of calling each bag in turn.

    Args:
        tables: The bags, by name. They may differ in width, mode, kind of key and options.
        features: Maps each column's name to its table's name, in the order of the result. By
            default, each table has one column of its own name.
    """

    _configs: list[Any] | None = None
    _is_weighted: bool | None = None  # None uses the weights of a batch that has some

    def __init__(
        self, tables: Mapping[str, HashEmbeddingBag], features: Mapping[str, str] | None = None
    ) -> None:
        super().__init__()
        self.tables = NamedBags(tables)
        given = {name: name for name in tables} if features is None else features
        self._set_features([(name, name, table) for name, table in given.items()])

    def _set_features(self, features: list[tuple[str, str, str]]) -> None:
        if not features:
            raise ValueError("a collection needs at least one table and one feature")
        for _, column, table in features:
            if not isinstance(column, str):
                raise TypeError(f"a feature's name must be a string, not {column!r}")
            if table not in self.tables:
                raise ValueError(
                    f"the feature {column!r} names the table {table!r}, but the tables are "
                    f"{list(self.tables)}"
                )
        self._keys, self._columns, self._table_names = zip(*features, strict=True)

    @classmethod
    def from_configs(
        cls: type[Collection],
        configs: Iterable[Any],
        is_weighted: bool = False,
        bag_class: Callable[..., HashEmbeddingBag] = HashEmbeddingBag,
        **options: Any,
    ) -> Collection:
        """Returns a collection with the names, order and initial range of TorchRec's.

        Args:
            configs: TorchRec's `EmbeddingBagConfig`s. `num_embeddings` sets only that range.
            is_weighted: Whether a batch's weights multiply its rows.
            bag_class: Makes each table.
            options: Each table's. With a `seed`, table i gets `seed + i`.
        """
        if not callable(bag_class):  # TorchRec has the device here
            raise TypeError(f"bag_class must be a class, not {bag_class!r}. Did you mean device=?")
        own = list(configs)
        collection = cls(_configs.bags_of(own, bag_class, options))
        collection._set_features(_configs.features_of(own))
        collection._configs, collection._is_weighted = own, is_weighted
        for config in own:  # as TorchRec does, whose models read them
            if not config.feature_names:
                config.feature_names = [config.name]
        return collection

    def embedding_bag_configs(self) -> list[Any]:
        """Returns the configs that `from_configs` was given."""
        if self._configs is None:
            raise RuntimeError("this collection has no configs, as from_configs() did not make it")
        return self._configs

    def is_weighted(self) -> bool:
        return bool(self._is_weighted)

    def forward(self, batch: Any) -> KeyedTensor:
        """Returns a row for each example, with each feature's columns under its name.

        Args:
            batch: A mapping of columns, a data frame, an Arrow table or a `KeyedJaggedTensor`. A
                column holds a bag, or one id, for each example. Other columns are ignored.
        """
        if self._can_trace(batch):
            bags = self._bags()
            return self._keyed(bags, torch.cat(self._results_in_graph(bags, batch), 1))
        return self._look_up(batch)

    def _bags(self) -> list[HashEmbeddingBag]:
        return self.tables.select(self._table_names)

    def _keyed(self, bags: list[HashEmbeddingBag], values: Tensor) -> KeyedTensor:
        if self._configs is not None and values.dtype.itemsize < 4:
            values = values.float()  # as TorchRec's are
        return KeyedTensor(self._keys, [bag.embedding_dim for bag in bags], values)

    @_compat.never_traced
    def _look_up(self, batch: Any) -> KeyedTensor:
        if self.training and _compat.is_recording_a_program():
            raise RuntimeError("a collection can be exported only in eval mode. Call eval() first")
        bags = self._bags()
        if (call := self._sharded_call(bags, batch)) is not None:
            return self._keyed(bags, call.run())
        columns = _batches.columns_of(batch, self._columns, self._is_weighted)
        return self._keyed(bags, _features.look_up(bags, columns, self._columns))

    # Sharded bags

    def _sharded_call(self, bags: list[Any], batch: Any) -> Any:
        for bag in bags:
            if bag._channel is not None:
                names, is_weighted = self._columns, self._is_weighted
                read = functools.partial(_batches.columns_of, batch, names, is_weighted)
                return bag._collection_call(bags, names, read)
        return None

    @_compat.never_traced
    def prefetch(self, batch: Any) -> None:
        """Starts to send the sharded bags' ids, for a later call with this batch."""
        if (call := self._sharded_call(self._bags(), batch)) is not None:
            call.prefetch()

    def gather(self: Collection, rank: int = 0) -> Collection | None:
        """Returns a copy with local bags, which have all ranks' ids, on that rank, and else None.

        Every rank must call it.
        """
        bags: dict[int, Any] = {id(bag): bag for bag in self.tables.values()}
        local = {key: bag.gather(rank) for key, bag in bags.items() if bag._channel is not None}
        if not local:
            raise RuntimeError("gather() is for a collection with sharded bags, and this has none")
        return None if None in local.values() else copy.deepcopy(self, local)

    # Compiled and exported graphs have an operator for each feature. These have no generator and no
    # comprehension over `zip`, which Dynamo refuses once their caller has run outside a graph.

    def _can_trace(self, batch: Any) -> bool:
        for name in self._table_names:
            if not self.tables[name]._can_trace():
                return False
        if _batches.is_keyed_jagged(batch):
            return all(map(_features.is_plain, self._bags()))
        if self._is_weighted or not isinstance(batch, Mapping):
            return False
        _batches.check_names(self._columns, batch)
        return all(map(_is_traceable, [batch[name] for name in self._columns]))

    def _results_in_graph(self, bags: list[HashEmbeddingBag], batch: Any) -> list[Tensor]:
        results = []
        if not _batches.is_keyed_jagged(batch):
            for bag, name in zip(bags, self._columns, strict=True):
                results.append(bag(_as_bags(batch[name])))
            _features.check_lengths(self._columns, [result.size(0) for result in results])
            return results
        places, examples = _batches.windows_of(batch, self._columns)
        ids, weights = Encoded(batch.values()), _batches.weights_in(batch, self._is_weighted)
        for bag, place in zip(bags, places, strict=True):
            window = batch.offsets().narrow(0, place * examples, examples + 1)
            results.append(
                bag._embed_in_graph(ids, bag.mode, window, True, weights, is_window=True)
            )
        return results


def _is_traceable(column: Any) -> bool:
    """A list of tensors or tuples is not, as it has to be checked."""
    if isinstance(column, list | tuple):
        return len(column) == 0 or not isinstance(column[0], Tensor | tuple)
    return isinstance(column, Tensor)


def _as_bags(column: Any) -> Any:
    if isinstance(column, Tensor):
        return column.unsqueeze(1) if column.dim() == 1 else column
    return column if starts_with_a_bag(column) else [[each] for each in column]
