"""Converts key types and keys between their Python forms and the forms that tables store."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from .. import _C
from .column import BYTES, NUMBER, STR, UUID, Column, Run

# What `keys()` returns: a tensor for numbers, and else an array.
KeyArray = Tensor | npt.NDArray[Any]

_TEXT_TYPES: dict[str, type] = {STR: str, BYTES: bytes, UUID: uuid.UUID}
_FROM_TEXT: dict[str, Callable[[bytes], Any]] = {
    STR: lambda text: text.decode("utf-8", "surrogatepass"),
    BYTES: bytes,
    UUID: lambda text: uuid.UUID(bytes=text),
}

BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class Encoded(NamedTuple):
    """Keys as the operators take them.

    torch.compile can trace a named tuple, but not an extension class. So this, `KeyType`, `Table`
    and `Values` are named tuples. `native` converts to the extension's class, and `of` from it.
    """

    items: Tensor
    text: Tensor | None = None
    valid: Tensor | None = None  # false where an element can equal no key

    @staticmethod
    def of(keys: _C.Keys | _C.Query) -> Encoded:
        if isinstance(keys, _C.Keys):
            return Encoded(keys.items, keys.text)
        own = keys.keys
        return Encoded(own.items, own.text, keys.valid)

    @property
    def native(self) -> _C.Keys:
        return _C.Keys(self.items, self.text)

    @property
    def native_query(self) -> _C.Query:
        return _C.Query(self.native, self.valid)

    def take(self, positions: Tensor) -> Encoded:
        return Encoded.of(self.native.take(positions))

    def unique(self) -> tuple[Encoded, Tensor]:
        """The distinct keys in order of first occurrence, and each key's position among them."""
        distinct, positions = self.native.unique()
        return Encoded.of(distinct), positions

    def cast_exactly(self, dtype: torch.dtype) -> Encoded:
        """A number that the dtype cannot represent becomes invalid."""
        return Encoded.of(self.native_query.cast_exactly(dtype))


class KeyType(NamedTuple):
    """As in ops/hash/key_types.h."""

    kind: str
    dtype: torch.dtype = torch.int64

    @staticmethod
    def of(key_type: _C.KeyType) -> KeyType:
        return KeyType(key_type.kind, key_type.dtype)

    @staticmethod
    def named(dtype: Any) -> KeyType:
        """The reverse of `name`."""
        if isinstance(dtype, torch.dtype):
            return KeyType(NUMBER, dtype)
        for category, python_type in _TEXT_TYPES.items():
            if dtype is python_type:
                return KeyType(category)
        if isinstance(dtype, np.dtype | str) and _C.is_time_kind(str(dtype)):
            return KeyType(str(dtype))
        raise TypeError(
            "dtype must be a torch.dtype, str, bytes, uuid.UUID, or a datetime64 or timedelta64 "
            f"with its unit, not {dtype!r}"
        )

    @property
    def name(self) -> Any:
        """The public `dtype`: a `torch.dtype`, a NumPy dtype, `str`, `bytes` or `UUID`."""
        if self.kind == NUMBER:
            return self.dtype
        return _TEXT_TYPES.get(self.kind) or np.dtype(self.kind)

    @property
    def has_text(self) -> bool:
        return self.kind in _TEXT_TYPES

    def __str__(self) -> str:
        return self.kind if self.kind != NUMBER else str(self.dtype)

    def column(self, keys: Encoded) -> Column:
        """Wraps keys of this type as a `Column`, which another table can encode in its own type."""
        category, _, unit = self.kind.removesuffix("]").partition("[")
        return Column(category, keys.items.shape, [Run(keys.items, None, unit)], None, keys.text)

    def decode(self, keys: Encoded) -> KeyArray:
        """Converts a vector of encoded keys to the tensor or array that `keys()` returns."""
        items, text, _ = keys
        if self.kind == NUMBER:
            return items
        if text is None:
            return items.numpy(force=True).view(self.kind)
        data, convert = text.numpy(force=True).tobytes(), _FROM_TEXT[self.kind]
        spans = itertools.pairwise([0, *items.tolist()])
        return np.fromiter((convert(data[begin:end]) for begin, end in spans), object, len(items))


def encode_keys(column: Column, key_type: KeyType | None = None) -> tuple[Encoded, KeyType]:
    """By default, in the type that holds every key."""
    wanted = None if key_type is None else _C.KeyType(key_type.kind, key_type.dtype)
    keys, chosen = column.native.encode(wanted)
    return Encoded.of(keys), KeyType.of(chosen)
