"""Keeps a compiled graph's lookups and changes of a map in order.

The graph sees only a handle, not the table behind it, and orders calls by writes to the handle.
"""

import torch
from torch import Tensor

from .. import _compat
from .table import Table

_fence = torch.ops.pinion.hash_fence.default

_UNFENCED = "a lookup without a fence"


def is_handle(table: Table) -> bool:
    return table.lines.dim() == 0


def after_lookup(table: Table, rows: Tensor) -> None:
    if is_handle(table) and not _compat.is_exporting() and _can_fence():
        _fence(table.lines, rows)


def can_change(table: Table) -> bool:
    """Whether a modification may be traced. Otherwise it runs eagerly, at a graph break."""
    return not is_handle(table) or (not _compat.is_exporting() and _all_are_fenced())


@_compat.run_while_tracing
def _can_fence() -> bool:
    """A fence writes to the handle, which is impossible in a subgraph: its inputs are read-only."""
    if in_subgraph := _compat.tracing_a_subgraph():
        _compat.notes_on_this_graph().add(_UNFENCED)
    return not in_subgraph


@_compat.run_while_tracing
def _all_are_fenced() -> bool:
    return _UNFENCED not in _compat.notes_on_this_graph()
