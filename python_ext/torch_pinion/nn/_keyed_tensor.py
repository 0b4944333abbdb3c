"""`KeyedTensor`: the result of a collection."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat


class KeyedTensor:
    """A matrix whose columns are named in groups. It has the methods of TorchRec's class.

    Args:
        keys: The name of each group, in order.
        length_per_key: The width of each.
        values: A row for each example.
    """

    def __init__(self, keys: Sequence[str], length_per_key: Sequence[int], values: Tensor) -> None:
        self._keys, self._lengths, self._values = keys, length_per_key, values

    def keys(self) -> list[str]:
        return list(self._keys)

    def values(self) -> Tensor:
        """Returns the whole matrix."""
        return self._values

    def length_per_key(self) -> list[int]:
        return list(self._lengths)

    def offset_per_key(self) -> list[int]:
        """Returns each group's first column, and then the matrix's width."""
        return [0, *itertools.accumulate(self._lengths)]

    def key_dim(self) -> int:
        return 1

    def device(self) -> torch.device:
        return self._values.device

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._keys:
            raise KeyError(f"the result has no {key!r}, only {self.keys()}")
        place = self._keys.index(key)
        return self._values.narrow(1, sum(self._lengths[:place]), self._lengths[place])

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def to_dict(self) -> dict[str, Tensor]:
        """Returns a view of each group. For many, this trains faster than indexing each."""
        return dict(zip(self._keys, self._values.split_with_sizes(self._lengths, 1), strict=True))

    def to(self, *args: Any, **kwargs: Any) -> KeyedTensor:
        """Takes the arguments of `Tensor.to`."""
        return KeyedTensor(self._keys, self._lengths, self._values.to(*args, **kwargs))

    def __repr__(self) -> str:
        return f"KeyedTensor({self.keys()}, {self.length_per_key()}, {self._values!r})"


def _flatten(keyed: KeyedTensor) -> tuple[list[Tensor], Any]:
    return [keyed.values()], [keyed.keys(), keyed.length_per_key()]


def _unflatten(tensors: Iterable[Tensor], context: Any) -> KeyedTensor:
    (values,) = tensors
    return KeyedTensor(context[0], context[1], values)


# A process that only loads an exported program needs this too.
_compat.register_container(KeyedTensor, "torch_pinion.nn.KeyedTensor", _flatten, _unflatten)
