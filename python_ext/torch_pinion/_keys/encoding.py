"""Turns keys and queries, in any container, into the tensors that the operators take."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _compat
from .column import BYTES, NUMBER, STR, Column, first_true
from .containers import MAX_NESTING, check_count, plain_tensor, read_column
from .key_types import Encoded, KeyArray, KeyType, encode_keys
from .objects import read_uniform


def simple_keys(keys: Any, kind: str) -> Encoded | None:
    """A fast path for the commonest Python keys: an integer, a string, or a flat list of either."""
    one = type(keys) in (int, str)
    if not one and type(keys) is not list:
        return None
    tensors = read_uniform((keys,) if one else keys, () if one else (len(keys),), kind)
    return None if tensors is None else Encoded(*tensors)


def simple_column(keys: Any, kind: str) -> Column | None:
    if (simple := simple_keys(keys, kind)) is None:
        return None
    return KeyType(NUMBER if simple.text is None else STR).column(simple)


def read_keys(keys: Any) -> Column:
    """Keys that are to be stored, so none may be null."""
    check_count(keys)
    column = read_column(keys)
    if column.null is not None and (position := first_true(column.null)) is not None:
        raise ValueError(f"keys must not be null, but there is a null at position {position}")
    return column


def as_keys(keys: Any, dtype: Any = None) -> tuple[Encoded, KeyType]:
    """Keys in the type that `dtype` names, or else in the one that holds them all."""
    if isinstance(keys, Tensor) and dtype in (None, keys.dtype):
        if not torch.compiler.is_compiling():
            check_count(keys)
        return Encoded(plain_tensor(keys)), KeyType(NUMBER, keys.dtype)
    if torch.compiler.is_dynamo_compiling():
        if isinstance(keys, Tensor) and isinstance(dtype, torch.dtype):
            return Encoded(torch.ops.pinion.hash_cast(keys, dtype)), KeyType(NUMBER, dtype)
        if (traced := trace_keys(keys, NUMBER, dtype or torch.int64)) is not None:
            return as_keys(traced.items, dtype)
    return _read_and_fit(keys, dtype)


@_compat.never_traced
def _read_and_fit(keys: Any, dtype: Any) -> tuple[Encoded, KeyType]:
    return encode_keys(read_keys(keys), None if dtype is None else KeyType.named(dtype))


def trace_keys(keys: Any, kind: str, dtype: torch.dtype) -> Encoded | None:
    """What torch.compile can put in a graph: tensors, and constants of one simple type."""
    if isinstance(keys, Tensor | np.ndarray):
        return Encoded(plain_tensor(torch.as_tensor(keys))) if kind == NUMBER else None
    shape: list[int] = []
    leaves = [keys]
    while leaves and all(isinstance(leaf, list | tuple) for leaf in leaves):
        if len(shape) == MAX_NESTING or any(len(leaf) != len(leaves[0]) for leaf in leaves):
            return None
        shape.append(len(leaves[0]))
        leaves = [element for leaf in leaves for element in leaf]

    def tensor(values: list[Any], of: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=of, device="cpu")

    if kind == NUMBER and all(isinstance(leaf, int) and abs(leaf) < 2**63 for leaf in leaves):
        return Encoded(tensor(leaves, torch.int64).view(shape))
    if kind == NUMBER and all(type(leaf) is float for leaf in leaves):
        return Encoded(
            tensor(leaves, dtype if dtype.is_floating_point else torch.float64).view(shape)
        )
    if kind in (STR, BYTES) and all(
        type(leaf) is (str if kind == STR else bytes) for leaf in leaves
    ):
        texts = [leaf.encode("utf-8", "surrogatepass") if kind == STR else leaf for leaf in leaves]
        ends = tensor(list(itertools.accumulate([len(text) for text in texts])), torch.int64)
        # PyTorch 2.11 can trace neither joining bytes nor iterating over them.
        joined = [text[place] for text in texts for place in range(len(text))]
        return Encoded(ends.view(shape), tensor(joined, torch.uint8))
    return None


@_compat.never_traced
def unique(keys: Any) -> tuple[KeyArray, Tensor]:
    """Relabels ids in one call.

    Returns:
        The distinct keys in order of first occurrence, as `HashMap.keys` gives them, and each
        key's position among them, in the shape of `keys`.
    """
    encoded, key_type = as_keys(keys)
    distinct, inverse = encoded.unique()
    return key_type.decode(distinct), inverse
