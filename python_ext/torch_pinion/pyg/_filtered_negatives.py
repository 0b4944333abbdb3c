"""Negative edges that are no edge of the graph, between nodes that have been seen."""

import bisect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data._columns import read_times
from ..data._subgraph import EdgeType
from ._negatives import Arrivals, Negatives, as_times
from ._nodes import Nodes
from ._source import Source, positions_of_ends

_REDRAWS = 16  # after these, a negative is drawn from a list of what is allowed


class FilteredNegatives:
    """Draws as `Negatives` does, given that the pair is allowed.

    A pair is a row and a target's rank. The row is the source's rank for binary negatives. It is
    the source's position for triplets, whose sources are not drawn.
    """

    def __init__(
        self, sampling: Any, sources: Negatives, targets: Negatives, known: Tensor
    ) -> None:
        """`known` has the positions of the ends of all pairs that are no negatives."""
        self._is_binary, self._sources, self._targets = sampling.is_binary(), sources, targets
        self._width = max(len(targets), 1)
        rows = sources.ranks(known[0]) if self._is_binary else known[0]
        columns = targets.ranks(known[1])
        codes = (rows * self._width + columns)[(rows >= 0) & (columns >= 0)]
        codes = torch.from_numpy(np.sort(codes.numpy())).unique_consecutive()
        self._codes = torch.cat([codes, codes.new_full((1,), 2**63 - 1)])  # no search ends past it

    def _existing(self, count: int, times: Any) -> tuple[Tensor, Tensor]:
        return self._sources.existing(count, *times), self._targets.existing(count, *times)

    def _place(self, rows: Any, columns: Any = 0) -> Tensor:
        return torch.searchsorted(self._codes, rows * self._width + columns)

    def _free_weights(self, rows: int, columns: int) -> Tensor:
        """The weight of the allowed pairs in each of the first rows, within the first columns."""
        codes = self._codes[: int(self._place(rows))]
        codes = codes[codes % self._width < columns]
        own, weights = codes // self._width, self._targets.weights(columns)
        taken = weights.new_zeros(rows).index_add_(0, own, weights[codes % self._width])
        has_free = own.bincount(minlength=rows) < columns
        # The subtraction may round a small remainder away.
        free = (weights.sum() - taken).clamp(min=weights.min().item() if columns else 0)
        return free * has_free * self._sources.weights(rows)

    def possible(self, sources: Tensor, times: Any) -> Tensor:
        """Which of the label edges can have a negative. `times` is as for `Negatives.existing`."""
        rows, columns = self._existing(len(sources), times)
        if not self._is_binary:
            return self._place(sources, columns) - self._place(sources) < columns
        # Both grow with time, and a pair that is allowed stays so.
        stages, order = (rows + columns).sort()

        def has_free_pair(i: int) -> bool:
            return bool(self._free_weights(int(rows[order[i]]), int(columns[order[i]])).any())

        end = 1  # the first is nearly always early, where a test costs least
        while end < len(order) and not has_free_pair(end - 1):
            end *= 2
        first = bisect.bisect_left(range(min(end, len(order))), True, key=has_free_pair)
        return rows + columns >= (stages[first] if first < len(stages) else torch.inf)

    def draw(
        self, sampling: Any, count: int, sources: Tensor, times: Any, generator: Any
    ) -> tuple[Tensor | None, Tensor]:
        """The positions of the sources, unless they are the label edges' own, and the targets."""
        row_ends, column_ends = self._existing(count, times)
        if not (
            sampling.is_binary() == self._is_binary
            and sampling.src_weight is self._sources.weight
            and sampling.dst_weight is self._targets.weight
            and column_ends.all()
            and (row_ends.all() or not self._is_binary)
        ):
            raise _changed_error()
        pending = torch.arange(count, device="cpu")
        rows, columns = sources[pending % len(sources)], torch.empty_like(pending)
        for _ in range(_REDRAWS):
            if self._is_binary:
                rows[pending] = self._sources.draw_ranks(row_ends[pending], generator)
            columns[pending] = self._targets.draw_ranks(column_ends[pending], generator)
            codes = rows[pending] * self._width + columns[pending]
            pending = pending[self._codes[torch.searchsorted(self._codes, codes)] == codes]
            if len(pending) == 0:
                break

        # Those with the same choices share one list.
        alike = torch.stack(
            [(row_ends if self._is_binary else rows)[pending], column_ends[pending]]
        )
        if self._is_binary and len(pending) > 0:
            for (height, width), own in _groups(alike, pending):
                rows[own] = _choose(self._free_weights(height, width), len(own), generator)
            alike[0] = rows[pending]
        for (row, width), own in _groups(alike, pending):
            weights = self._targets.weights(width)
            taken = self._codes[int(self._place(row)) : int(self._place(row, width))]
            weights[taken % self._width] = 0
            columns[own] = _choose(weights, len(own), generator)
        drawn = self._sources.positions(rows) if self._is_binary else None
        return drawn, self._targets.positions(columns)


def _groups(keys: Tensor, members: Tensor) -> list[tuple[tuple[int, ...], list[int]]]:
    groups: dict[tuple[int, ...], list[int]] = {}
    for key, member in zip(keys.t().tolist(), members.tolist(), strict=True):
        groups.setdefault(tuple(key), []).append(member)
    return list(groups.items())


def _choose(weights: Tensor, count: int, generator: Any) -> Tensor:
    allowed = weights.nonzero().view(-1)
    if len(allowed) == 0:
        raise _changed_error()
    sums = weights[allowed].cumsum(0)
    points = torch.rand(count, dtype=sums.dtype, generator=generator, device="cpu") * sums[-1]
    return allowed[torch.searchsorted(sums[:-1], points, right=True)]


def _changed_error() -> ValueError:
    return ValueError(
        "filter_negatives: neg_sampling or strictly_before has changed since the loader was made. "
        "Make a new loader"
    )


def first_sightings(
    source: Source, times: dict[EdgeType, Any], nodes: dict[str, Nodes], name: str
) -> Arrivals | None:
    """When each node of a type is first an end of an edge. None if no edges of it have times."""
    seen, firsts = [], []
    for kind, column in times.items():
        if name not in kind[::2]:
            continue
        ticks, time_kind = read_times(column, "time_attr")
        ticks = ticks.double() if ticks.is_floating_point() else ticks.long()
        ends = positions_of_ends(kind, source.edges[kind], nodes, "edge_index")
        for own in (row for row, end in zip(ends, kind[::2], strict=True) if end == name):
            first = ticks.new_zeros(len(nodes[name]))
            first.scatter_reduce_(0, own, ticks, "amin", include_self=False)
            seen.append(own.bincount().nonzero().view(-1))
            firsts.append(as_times(first[seen[-1]], time_kind))
    if not seen:
        return None
    # A column without elements has no kind of time.
    positions = torch.cat(seen).numpy()
    moments = np.concatenate([each for each in firsts if len(each) > 0] or firsts)
    order = moments.argsort(kind="stable")
    earliest = order[np.unique(positions[order], return_index=True)[1]]
    return torch.from_numpy(positions[earliest]), moments[earliest]
