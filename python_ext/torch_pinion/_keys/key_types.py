"""The type in which a table holds its keys: choosing one, converting to it exactly, and back."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from .. import _C
from .column import (
    BYTES,
    DURATION,
    FAMILY_NAMES,
    NUMBER,
    STR,
    TIMESTAMP,
    UUID,
    Column,
    Origin,
    Run,
    first_true,
)

# What `keys()` returns: a tensor for numbers, and else an array.
KeyArray = Tensor | npt.NDArray[Any]

_TEXT_TYPES: dict[str, type] = {STR: str, BYTES: bytes, UUID: uuid.UUID}
_FROM_TEXT: dict[str, Callable[[bytes], Any]] = {
    STR: lambda text: text.decode("utf-8", "surrogatepass"),
    BYTES: bytes,
    UUID: lambda text: uuid.UUID(bytes=text),
}

_ATTOSECONDS = {
    **{unit: 1000**power for power, unit in enumerate(["as", "fs", "ps", "ns", "us", "ms", "s"])},
    **{unit: 10**18 * n for unit, n in {"m": 60, "h": 3600, "D": 86400, "W": 604800}.items()},
}

KINDS = {NUMBER, *_TEXT_TYPES} | {
    f"{family}[{unit}]" for family in (TIMESTAMP, DURATION) for unit in _ATTOSECONDS
}

_INT64_MAX = 2**63 - 1
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class Encoded(NamedTuple):
    """Keys as the operators take them."""

    items: Tensor
    text: Tensor | None = None
    valid: Tensor | None = None  # false where an element can equal no key


class KeyType(NamedTuple):
    kind: str  # one of KINDS: a family, with the unit of times
    dtype: torch.dtype = torch.int64

    @staticmethod
    def named(dtype: Any) -> KeyType:
        """The reverse of `name`."""
        if isinstance(dtype, torch.dtype):
            return KeyType(NUMBER, dtype)
        for family, python_type in _TEXT_TYPES.items():
            if dtype is python_type:
                return KeyType(family)
        if isinstance(dtype, np.dtype | str) and "[" in str(dtype) and str(dtype) in KINDS:
            return KeyType(str(dtype))
        raise TypeError(
            "dtype must be a torch.dtype, str, bytes, uuid.UUID, or a datetime64 or timedelta64 "
            f"with its unit, not {dtype!r}"
        )

    @property
    def name(self) -> Any:
        """The type as users know it."""
        if self.kind == NUMBER:
            return self.dtype
        return _TEXT_TYPES.get(self.kind) or np.dtype(self.kind)

    @property
    def family(self) -> str:
        return self.kind.partition("[")[0]

    @property
    def unit(self) -> str:
        return self.kind.partition("[")[2].removesuffix("]")

    @property
    def has_text(self) -> bool:
        return self.kind in _TEXT_TYPES

    def __str__(self) -> str:
        return self.kind if self.kind != NUMBER else str(self.dtype)

    def require_family(self, column: Column, action: str) -> None:
        if column.family not in (None, self.family):
            assert column.family is not None
            given = f" ({_own_types(column)[0]})" if column.runs else ""
            raise TypeError(
                f"cannot {action} a table of {FAMILY_NAMES[self.family]} ({self}) "
                f"with {FAMILY_NAMES[column.family]}{given}"
            )

    def encode(self, column: Column) -> Encoded:
        """A column of this family, in this type."""
        items: Tensor | None = None
        valid: Tensor | None = None
        for run in column.runs:
            values, exact = self._convert(run)
            mask = _both(run.where, exact)
            if items is None or valid is None or mask is None:
                items, valid = values, mask
            else:
                bits = BITS[self.dtype.itemsize]
                items = values.view(bits).where(mask, items.view(bits)).view(self.dtype)
                valid = valid | mask
        text = column.text
        if items is None:
            items = torch.zeros(column.shape, dtype=self.dtype, device="cpu")
            valid = items.new_zeros(column.shape, dtype=torch.bool)
        if self.has_text and text is None:
            text = items.new_empty(0, dtype=torch.uint8)
        return Encoded(items, text, valid)

    def _convert(self, run: Run) -> tuple[Tensor, Tensor | None]:
        if run.unit:
            return _rescale(run.values, _ATTOSECONDS[run.unit], _ATTOSECONDS[self.unit])
        if run.origin is Origin.PYTHON_FLOAT and (
            self.dtype.is_floating_point or self.dtype.is_complex
        ):
            return run.values.to(self.dtype), None
        return _C.cast_exactly(run.values, self.dtype)

    def decode(self, items: Tensor, text: Tensor | None) -> KeyArray:
        """A vector of keys, as users know them."""
        if self.kind == NUMBER:
            return items
        if text is None:
            return items.numpy(force=True).view(self.kind)
        data, convert = text.numpy(force=True).tobytes(), _FROM_TEXT[self.kind]
        spans = itertools.pairwise([0, *items.tolist()])
        return np.fromiter((convert(data[begin:end]) for begin, end in spans), object, len(items))


def _both(mask: Tensor | None, other: Tensor | None) -> Tensor | None:
    return other if mask is None else mask if other is None else mask & other


def _rescale(ticks: Tensor, size: int, new_size: int) -> tuple[Tensor, Tensor | None]:
    if size == new_size:
        return ticks, None
    factor = max(size, new_size) // min(size, new_size)
    if factor > _INT64_MAX:
        return torch.zeros_like(ticks), ticks == 0
    if size < new_size:
        return ticks // factor, ticks % factor == 0
    limit = _INT64_MAX // factor
    return ticks * factor, (ticks >= -limit) & (ticks <= limit)


def _own_types(column: Column) -> list[KeyType]:
    assert column.family is not None
    return [
        KeyType(f"{column.family}[{run.unit}]" if run.unit else column.family, run.values.dtype)
        for run in column.runs
    ]


def _candidates(columns: Sequence[Column], own: list[KeyType]) -> list[KeyType]:
    """The types that could hold all of these, the best first."""
    if own[0].kind != NUMBER:
        return sorted(set(own), key=lambda each: _ATTOSECONDS.get(each.unit, 0))
    runs = [run for column in columns for run in column.runs]
    # Integers alone never become floats.
    dtypes = {run.values.dtype for run in runs if run.origin is not Origin.HUGE_INTEGER}
    wide = [torch.int64, torch.uint64]
    if any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes):
        wide = [torch.float64, *wide]
    if any(dtype.is_complex for dtype in dtypes):
        wide = [torch.complex64, *wide]
    only = list(dtypes) if len(dtypes) == 1 else []
    return [KeyType(NUMBER, dtype) for dtype in only + wide]


def choose_type(*columns: Column) -> KeyType:
    """The type that holds every element of columns of one family. The last is the newest."""
    own = [each for column in columns if column.family for each in _own_types(column)]
    if not own:
        family = columns[-1].family
        return KeyType(family if family in _TEXT_TYPES else NUMBER)
    candidates = _candidates(columns, own)
    for candidate in candidates:
        if all(unfit_position(candidate.encode(column)) is None for column in columns):
            return candidate
    tried = " or all fit ".join(dict.fromkeys(str(each) for each in candidates))
    raise ValueError(f"keys must all fit {tried.replace('torch.', '')}, and these do not")


def unfit_position(keys: Encoded) -> int | None:
    return None if keys.valid is None else first_true(~keys.valid)


def encode_keys(column: Column, key_type: KeyType) -> Encoded:
    """Like `key_type.encode`, but every element must be a key."""
    keys = key_type.encode(column)
    if (position := unfit_position(keys)) is not None:
        raise ValueError(
            f"the key {_describe(column, position)}does not fit {key_type} (position {position}); "
            "choose a wider dtype"
        )
    return keys._replace(valid=None)


def _describe(column: Column, position: int) -> str:
    for run, own in zip(column.runs, _own_types(column), strict=True):
        if run.where is None or run.where.reshape(-1)[position]:
            key = own.decode(run.values.reshape(-1)[position : position + 1], None)[0]
            return f"{key.item() if isinstance(key, Tensor) else key} "
    return ""
