"""Draws the nodes of negative edges."""

import numpy as np
import torch
from torch import Tensor

from .._keys.column import NUMBER
from .._keys.key_types import Encoded, KeyType
from .._tables.hash_tensor import HashTensor
from ..data._columns import NodeTimes
from ._nodes import Nodes


class Negatives:
    """Where nodes have times, only those that exist by a positive edge's time are drawn for it."""

    def __init__(self, nodes: Nodes, weight: Tensor | None, times: NodeTimes | None) -> None:
        self.weight, self._count = weight, len(nodes)
        if self._count == 0:
            raise ValueError(f"negatives cannot be drawn from {nodes.label}, as there are none")
        self._order: Tensor | None = None
        self._sums: Tensor | None = None
        if times is not None:
            own, self._order = times.at(nodes.ids()).runs[0].values.sort(stable=True)
            self._times = _as_array(own, times.kind)
        if weight is not None:
            weights = _checked_weights(weight, nodes)
            self._sums = (weights if self._order is None else weights[self._order]).cumsum(0)

    def draw(
        self, count: int, times: Tensor | None, kind: str, generator: torch.Generator | None
    ) -> Tensor:
        """Returns positions. Negative i belongs to positive edge i % (number of positives)."""
        ends = torch.full((count,), self._count, device="cpu")
        if self._order is not None and times is not None:
            limits = _as_array(times, kind)
            if kind != NUMBER:
                limits = limits.astype(self._times.dtype)  # rounds down
            found = torch.from_numpy(np.resize(self._times.searchsorted(limits, "right"), count))
            ends = found.clamp(min=1)  # if none exists yet, the earliest, as in PyG
        draws = torch.rand(count, dtype=torch.float64, generator=generator, device="cpu")
        if self._sums is None:
            picks = (draws * ends).long()
        else:
            picks = torch.searchsorted(self._sums, draws * self._sums[ends - 1], right=True)
        picks = picks.minimum(ends - 1)
        return picks if self._order is None else self._order[picks]


def _as_array(times: Tensor, kind: str) -> np.ndarray:
    return np.asarray(
        KeyType(kind).decode(Encoded(times.double() if times.is_floating_point() else times))
    )


def _checked_weights(weight: Tensor, nodes: Nodes) -> Tensor:
    if isinstance(weight, HashTensor):
        weight = nodes.rows_in(weight)
    weights = weight.detach().to("cpu", torch.float64)
    if weights.shape != (len(nodes),):
        raise ValueError(
            f"neg_sampling needs a weight for each of {nodes.label}, {len(nodes)}, not the shape "
            f"{tuple(weights.shape)}"
        )
    if not (weights.ge(0).all() and 0 < weights.sum() < torch.inf):
        raise ValueError("neg_sampling's weights must be finite, non-negative and not all zero")
    return weights
