"""Reads a graph's ids, weights and times from their containers."""

import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _C
from .._keys.column import NUMBER, Column, first_true
from .._keys.containers import read_column
from .._keys.key_types import Encoded, KeyType, encode_keys
from .._tables.hash_tensor import HashTensor
from .._tables.table import Table


def on_cpu(data: Any) -> Column:
    if isinstance(data, Column):
        return data
    return read_column(data.cpu() if isinstance(data, Tensor) else data)


def column_of(items: Tensor, kind: str = NUMBER, text: Tensor | None = None) -> Column:
    key_type = KeyType(kind, items.dtype)
    column = key_type.column(Encoded(items, text))
    if text is None:
        return column
    return column._replace(
        element=lambda at: key_type.decode(Encoded(items, text).take(_one(at)))[0]
    )


def _one(position: int) -> Tensor:
    return torch.tensor([position], device="cpu")


def as_columns(ends: Any) -> Any:
    """The two columns of a data frame that has two. Anything else is returned as it is."""
    names = getattr(ends, "column_names", getattr(ends, "columns", ()))
    return [ends[name] for name in names] if len(names) == 2 else ends


def read_ends(edge_index: Any, name: str = "edge_index") -> tuple[Column, Column]:
    """The sources and the targets."""
    edge_index = as_columns(edge_index)
    if isinstance(edge_index, Tensor):
        edge_index = on_cpu(edge_index).runs[0].values
    is_array = isinstance(edge_index, Tensor | np.ndarray)
    if isinstance(edge_index, list | tuple) and len(edge_index) == 2:
        return on_cpu(edge_index[0]), on_cpu(edge_index[1])
    whole = edge_index if is_array else read_column(edge_index)
    if len(whole.shape) != 2 or whole.shape[0] != 2:
        raise ValueError(
            f"{name} must have 2 dimensions and 2 rows, or be a pair of columns, but has the shape "
            f"{tuple(whole.shape)}"
        )
    if is_array:
        return on_cpu(whole[0]), on_cpu(whole[1])
    sources, targets = np.arange(2 * whole.shape[1]).reshape(2, -1)
    return whole.take(sources), whole.take(targets)


def read_times(times: Any, name: str) -> tuple[Tensor, str]:
    """A vector of numbers or ticks, and their kind."""
    column = on_cpu(times)
    _C.check_column(column.native, name)
    (items, text, _), (kind, _) = encode_keys(column)
    if text is not None:
        raise TypeError(f"{name} must hold numbers or times, not {_C.describe_category(kind)}")
    return items, kind


def rows_of(ids: Column, table: Table, complaint: str) -> Tensor:
    """`complaint` ends the message for an id that the table lacks."""
    if _C.check_column(ids.native, "the ids") == 0:
        return torch.empty(0, dtype=torch.int64, device="cpu")
    rows = table.find(table.encode(ids))
    if (position := first_true(rows < 0)) is not None:
        raise ValueError(f"the node {ids.describe(position)} {complaint}")
    return rows


def digest(column: Column) -> list[Any]:
    """Numbers that summarise a column, for seeding. Their `hash` is the same in every process."""
    numbers = [number for run in column.runs for number in run.values.reshape(-1).tolist()]
    if column.text is not None and numbers:
        numbers.append(zlib.crc32(column.text[: numbers[-1]].numpy().data))
    return numbers


class NodeTimes(NamedTuple):
    table: Table
    times: Tensor
    kind: str = NUMBER

    @staticmethod
    def of(node_time: Any) -> "NodeTimes":
        if isinstance(node_time, NodeTimes):
            return node_time
        if not isinstance(node_time, HashTensor):
            raise TypeError(f"node_time must be a HashTensor, not {type(node_time).__name__}")
        if node_time.dim() != 1:
            raise ValueError(f"node_time must have 1 dimension, not {node_time.dim()}")
        own: Any = node_time.detach().cpu()
        return NodeTimes(own._table, own.as_tensor())

    def at(self, ids: Column) -> Column:
        rows = rows_of(ids, self.table, "has no time in node_time")
        return column_of(Encoded(self.times).take(rows).items, self.kind)
