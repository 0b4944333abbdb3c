"""A saved graph is a list of its edges, so it does not depend on how they are held in memory."""

from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._keys.column import Column
from .._keys.key_types import BITS, Encoded
from ._columns import column_of

VERSION = 2

Edges = tuple[Column, Column, Column | None, Column | None]  # sources, targets, weights, times


def saved(core: _C.Graph) -> dict[str, Any]:
    graph = core.listed()
    nodes = [(each.keys.items, each.keys.text, each.kind) for each in graph.nodes]
    return {
        "version": VERSION,
        # Pickle cannot load every dtype.
        "nodes": [(items.view(BITS[items.itemsize]), items.dtype, *rest) for items, *rest in nodes],
        "edges": [
            (each.ends.view(torch.int32), each.weights, each.times, each.time_kind)
            for each in graph.edges
        ],
    }


def edges_in(graph: dict[str, Any], end_types: list[tuple[int, int]]) -> list[Edges]:
    if graph["version"] != VERSION:
        raise ValueError(
            f"this sampler was saved in format version {graph['version']!r}, and this Pinion reads "
            f"up to version {VERSION}; upgrade torch-pinion"
        )

    def keys(node_type: int, rows: Tensor) -> Column:
        bits, dtype, text, kind = graph["nodes"][node_type]
        items, text, _ = Encoded(bits.view(dtype), text).take(rows.long() & 0xFFFFFFFF)
        return column_of(items, kind, text)

    return [
        (
            keys(source, ends[0]),
            keys(target, ends[1]),
            None if weights is None else column_of(weights),
            None if times is None else column_of(times, kind),
        )
        for (source, target), (ends, weights, times, kind) in zip(
            end_types, graph["edges"], strict=True
        )
    ]
