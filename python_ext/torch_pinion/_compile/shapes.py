"""The shapes of the operators' results, for torch.compile and the meta device."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .. import _C

F = TypeVar("F", bound=Callable[..., Any])


def _shapes_of(name: str) -> Callable[[F], F]:
    return cast(Callable[[F], F], torch.library.register_fake(f"pinion::{name}"))


def _like_query(table: list[Tensor], query: Tensor, dtype: torch.dtype) -> Tensor:
    """The result is on the table's device, or on the query's if a GPU queries a pinned table."""
    return (table[1] if query.device.type == "cpu" else query).new_empty(query.shape, dtype=dtype)


@_shapes_of("hash_build")
def _build(keys: Tensor, text: Tensor | None, capacity: int, seed: int | None) -> list[Tensor]:
    if keys.dim() != 1:
        raise ValueError(f"keys must be one-dimensional, not of shape {tuple(keys.shape)}")
    count = keys.shape[0]
    rows = torch.sym_max(torch.sym_max(capacity, count), _C.LEAST_CAPACITY)
    buckets = rows * 4 // 13 + 1  # bucket_count_for() of layout.h, for symbolic sizes
    parts = [keys.new_empty((1 + buckets, 8), dtype=torch.int64), keys.new_empty(rows)]
    if text is not None:
        parts.append(text.new_empty(text.numel() + (rows - count) * _C.SPARE_TEXT_BYTES))
    return parts


@_shapes_of("hash_cast")
def _cast(keys: Tensor, dtype: torch.dtype) -> Tensor:
    return keys.new_empty(keys.shape, dtype=dtype)


@_shapes_of("hash_copy")
def _copy(part: Tensor, device: torch.device, non_blocking: bool) -> Tensor:
    return part.new_empty(part.shape, device=device)


@_shapes_of("hash_find")
@_shapes_of("hash_insert")
def _rows(table: list[Tensor], query: Tensor, *_: Any) -> Tensor:
    return _like_query(table, query, torch.int64)


@_shapes_of("hash_erase")
def _erase(table: list[Tensor], query: Tensor, *_: Any) -> Tensor:
    return _like_query(table, query, torch.bool)


@_shapes_of("hash_fence")
def _fence(handle: Tensor, rows: Tensor) -> None:
    return None


@_shapes_of("hash_gather")
def _gather(
    table: list[Tensor], query: Tensor, text: Any, valid: Any, values: Tensor, *_: Any
) -> tuple[Tensor, Tensor]:
    rows = _rows(table, query)
    return rows.new_empty(query.shape + values.shape[1:], dtype=values.dtype), rows


@_shapes_of("hash_gather_into")
def _gather_into(
    table: list[Tensor],
    query: Tensor,
    text: Any,
    valid: Any,
    values: Tensor,
    fill: Any,
    out: Tensor,
) -> None:
    _check_out(out, query.shape + values.shape[1:])


def _check_out(out: Tensor, shape: tuple[int, ...]) -> None:
    if out.shape != shape:
        raise ValueError(f"get: in compiled code `out` must have the shape {tuple(shape)}")


@_shapes_of("hash_gather_quantized")
def _gather_quantized(
    table: list[Tensor],
    query: Tensor,
    text: Any,
    valid: Any,
    stored: Tensor,
    dtype: torch.dtype,
    bits: int,
    row_shape: list[int],
    fill: Any,
) -> Tensor:
    return _rows(table, query).new_empty((*query.shape, *row_shape), dtype=dtype)


@_shapes_of("hash_gather_quantized_into")
def _gather_quantized_into(*arguments: Any) -> None:
    *inputs, out = arguments
    _check_out(out, _gather_quantized(*inputs).shape)


@_shapes_of("hash_expand")
def _expand(stored: Tensor, dtype: torch.dtype, bits: int, row_shape: list[int]) -> Tensor:
    return stored.new_empty((stored.shape[0], *row_shape), dtype=dtype)


@_shapes_of("embedding_lookup")
def _embedding_lookup(
    table: list[Tensor],
    query: Tensor,
    text: Any,
    weight: Tensor,
    mode: str | None,
    offsets: Tensor | None,
    include_last_offset: bool,
    *_: Any,
) -> tuple[Tensor, Tensor]:
    count = query.numel()
    if mode is not None:
        count = query.size(0) if offsets is None else offsets.size(0) - int(include_last_offset)
    numbers = query.numel() + (_C.MOMENT_SIZE if len(table) == 1 else 0)
    return weight.new_empty(count, weight.size(1)), weight.new_empty(numbers, dtype=torch.int64)


@_shapes_of("embedding_follow")
def _embedding_follow(handle: Tensor, rows: Tensor, *_: Any) -> Tensor:
    return rows.new_empty(rows.shape)
