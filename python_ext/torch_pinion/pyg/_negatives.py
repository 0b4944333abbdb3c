"""Draws the nodes of negative edges."""

import numpy as np
import torch
from torch import Tensor

from .._keys.column import NUMBER
from .._keys.key_types import Encoded, KeyType
from .._tables.hash_tensor import HashTensor
from ..data._columns import NodeTimes
from ._nodes import Nodes

Arrivals = tuple[Tensor, np.ndarray]  # the positions of the nodes that ever exist, and from when


class Negatives:
    """The nodes of one type that can be drawn, ranked by the time from which they exist."""

    def __init__(self, nodes: Nodes, weight: Tensor | None, arrivals: Arrivals | None) -> None:
        if len(nodes) == 0:
            raise ValueError(f"negatives cannot be drawn from {nodes.label}, as there are none")
        self.weight, self.node_count = weight, len(nodes)
        self._positions: Tensor | None = None  # by rank, unless the two are equal
        self._times: np.ndarray | None = None
        self._weights: Tensor | None = None
        if arrivals is not None:
            order = arrivals[1].argsort(kind="stable")
            self._positions, self._times = arrivals[0][order], arrivals[1][order]
        if weight is not None:
            ranked = self.positions(torch.arange(len(self), device="cpu"))
            weights = _checked_weights(weight, nodes)[ranked]
            drawn = weights > 0
            self._positions, self._weights = ranked[drawn], weights[drawn]
            self._times = None if self._times is None else self._times[drawn.numpy()]
            self._sums = self._weights.cumsum(0)

    def __len__(self) -> int:
        return self.node_count if self._positions is None else len(self._positions)

    def positions(self, ranks: Tensor) -> Tensor:
        return ranks if self._positions is None else self._positions[ranks]

    def ranks(self, positions: Tensor) -> Tensor:
        """-1 for a node that is never drawn."""
        own = torch.arange(len(self), device="cpu")
        return own.new_full((self.node_count,), -1).index_put_((self.positions(own),), own)[
            positions
        ]

    def weights(self, end: int) -> Tensor:
        """A copy of the weights of the ranks below `end`."""
        if self._weights is None:
            return torch.ones(end, dtype=torch.float64, device="cpu")
        return self._weights[:end].clone()

    def existing(self, count: int, times: Tensor | None, kind: str, strict: bool) -> Tensor:
        """How many nodes exist for each negative. Negative i has the time i % len(times)."""
        if self._times is None or times is None:
            return torch.full((count,), len(self), device="cpu")
        exact = as_times(times, kind)
        limits = exact.astype(self._times.dtype)  # rounds down
        found = self._times.searchsorted(limits, "right")
        if strict:
            found = np.where(limits == exact, self._times.searchsorted(limits, "left"), found)
        return torch.from_numpy(np.resize(found, count))

    def draw_ranks(self, ends: Tensor, generator: torch.Generator | None) -> Tensor:
        """One below each of `ends`, which are positive."""
        draws = torch.rand(len(ends), dtype=torch.float64, generator=generator, device="cpu")
        if self._weights is None:
            picks = (draws * ends).long()
        else:
            picks = torch.searchsorted(self._sums, draws * self._sums[ends - 1], right=True)
        return picks.minimum(ends - 1)

    def draw(
        self, count: int, times: Tensor | None, kind: str, generator: torch.Generator | None
    ) -> Tensor:
        """Returns positions. If no node exists yet, the earliest is drawn, as in PyG."""
        ends = self.existing(count, times, kind, strict=False).clamp(min=1)
        return self.positions(self.draw_ranks(ends, generator))


def node_arrivals(nodes: Nodes, times: NodeTimes | None) -> Arrivals | None:
    if times is None:
        return None
    own = as_times(times.at(nodes.ids()).runs[0].values, times.kind)
    return torch.arange(len(own), device="cpu"), own


def as_times(times: Tensor, kind: str) -> np.ndarray:
    """Numbers become long doubles, in which integers and floats compare exactly."""
    if kind == NUMBER:
        return (
            (times.double() if times.is_floating_point() else times).numpy().astype(np.longdouble)
        )
    return np.asarray(KeyType(kind).decode(Encoded(times)))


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
