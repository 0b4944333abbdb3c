"""`HashMap`: integer keys to rows."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from . import _C, _compat  # noqa: F401  (_C defines torch.ops.pinion)
from ._keys import as_keys, as_query

T = TypeVar("T")

_build = torch.ops.pinion.hash_build.default
_copy = torch.ops.pinion.hash_copy.default
_find = torch.ops.pinion.hash_find.default
_gather = torch.ops.pinion.hash_gather.default
_gather_into = torch.ops.pinion.hash_gather_into.default


def _checked(device: torch.device) -> torch.device:
    if device.type not in ("cpu", _compat.device_type()):
        raise ValueError(f"a table can live on the CPU or on Pinion's device, not on {device}")
    return device


class HashMap:
    """Maps distinct integer keys to rows, numbered in the order given.

    Numbers compare by value, whatever their dtype. A query has any shape, and may lie on the CPU
    wherever the map is.

    Args:
        keys: A tensor, array or sequence. The map keeps its own copy.
        dtype: The keys' dtype, in which they must fit. By default, the one they have.
        device: Where the map lives. By default, where the keys are.
    """

    def __init__(
        self,
        keys: Any = None,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        tensor = as_keys([] if keys is None else keys, dtype)
        if device is None:
            device = tensor.device if isinstance(keys, Tensor) else torch.get_default_device()
        self._keys: Tensor = _copy(tensor, _checked(torch.device(device)), False)
        # Not PyTorch's generator: building a table must not change a seeded program's numbers.
        self._table: Tensor = _build(self._keys, secrets.randbits(63))

    @property
    def dtype(self) -> torch.dtype:
        return self._keys.dtype

    @property
    def device(self) -> torch.device:
        return self._keys.device

    @property
    def nbytes(self) -> int:
        """The size of the table, keys included."""
        return sum(part.nbytes for part in self._parts())

    def find(self, query: Any) -> Tensor:
        """Returns int64 rows in the query's shape, with -1 for a missing key."""
        return cast(Tensor, _find(self._table, self._keys, *as_query(query, self._keys.dtype)))

    def contains(self, query: Any) -> Tensor:
        """Returns a bool mask in the query's shape."""
        return self.find(query) >= 0

    def keys(self) -> Tensor:
        """Returns a copy of the keys, in row order."""
        return self._keys.clone()

    def get(self, key: Any, default: T | None = None) -> int | T | None:
        """Returns one key's row, or `default`."""
        row = self.find(key)
        if row.dim() != 0:
            raise TypeError(
                f"expected one key, not a query of shape {tuple(row.shape)}; "
                "use find() or contains()"
            )
        return number if (number := int(row)) >= 0 else default

    def items(self) -> Iterator[tuple[int, int]]:
        return ((key, row) for row, key in enumerate(self))

    def __getitem__(self, key: Any) -> int:
        row = self.get(key)
        if row is None:
            raise KeyError(key)
        return row

    def __contains__(self, key: Any) -> bool:
        return self.get(key) is not None

    def __iter__(self) -> Iterator[int]:
        return iter(self._keys.tolist())

    def __len__(self) -> int:
        return self._keys.numel()

    def __repr__(self) -> str:
        return f"HashMap({len(self)} keys, dtype={self.dtype}, device='{self.device}')"

    def copy(self) -> HashMap:
        return self._copy_to(self.device)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> HashMap:
        """Returns the map on `device`: itself if it is there, or else a copy."""
        device = torch.empty(0, device=device).device  # fills in a missing index
        return self if device == self.device else self._copy_to(device, non_blocking)

    def pin_memory(self) -> HashMap:
        """Returns the map in pinned memory: itself if it is there, or else a copy."""
        return self if self.is_pinned() else self._transform(Tensor.pin_memory)

    def is_pinned(self) -> bool:
        return all(part.is_pinned() for part in self._parts())

    def share_memory_(self) -> HashMap:
        for part in self._parts():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self._parts())

    def _parts(self) -> list[Tensor]:
        return [self._table, self._keys]

    def _copy_to(self, device: torch.device, non_blocking: bool = False) -> HashMap:
        return self._transform(lambda part: _copy(part, _checked(device), non_blocking))

    def _transform(self, transform: Callable[[Tensor], Tensor]) -> HashMap:
        result = object.__new__(type(self))
        result._table = transform(self._table)
        result._keys = transform(self._keys)
        return result

    def _gather(self, values: Tensor, query: Any, fill: Any, out: Tensor | None) -> Tensor:
        """Finds the keys and copies their rows of `values`, in one pass."""
        tensor, valid = as_query(query, self._keys.dtype)
        try:
            if out is None:
                return cast(
                    Tensor, _gather(self._table, self._keys, values, tensor, valid, fill)[0]
                )
            _gather_into(self._table, self._keys, values, tensor, valid, fill, out)
        except IndexError as error:  # C++ has no KeyError to raise
            raise KeyError(str(error)) from None
        return out
