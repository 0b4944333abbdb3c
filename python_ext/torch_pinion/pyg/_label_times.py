"""Refuses label times that may differ from their own edges' times by rounding.

`strictly_before` compares exactly, so rounding could put an edge in its own sample.
"""

from torch import Tensor

from .._keys.column import NUMBER
from .._keys.key_types import Encoded
from ..data._columns import read_times
from ..data._subgraph import EdgeType
from ._negatives import as_times
from ._sampler import NeighborSampler
from ._source import Source


def check_precision(
    source: Source, neighbors: NeighborSampler, labelled: EdgeType, labels: Tensor, label_kind: str
) -> None:
    if neighbors._time_attr is None or neighbors._sampler._node_times:
        return
    for kind, column in source.edge_values(neighbors._time_attr).items():
        if {*kind[::2]} != {*labelled[::2]}:
            continue
        times, time_kind = read_times(column, "time_attr")
        if time_kind == label_kind == NUMBER:
            fits = _fits(labels, times) and _fits(times, labels)
            types = str(times.dtype), str(labels.dtype)
        else:
            exact, unit = as_times(labels, label_kind), as_times(times[:0], time_kind).dtype
            fits = unit.kind != exact.dtype.kind or bool((exact.astype(unit) == exact).all())
            types = str(unit), str(exact.dtype)
        if len(times) > 0 and not fits:
            raise ValueError(
                f"strictly_before: the edges' times are {types[0]} and edge_label_time is "
                f"{types[1]}, and one of those types rounds the other's values. A label edge could "
                "then be in its own sample. Give both the same type"
            )


def _fits(numbers: Tensor, like: Tensor) -> bool:
    if numbers.dtype == like.dtype or not like.is_floating_point():
        return True
    valid = Encoded(numbers).cast_exactly(like.dtype).valid
    return valid is None or bool(valid.all())
