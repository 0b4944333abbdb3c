"""`HashEmbeddingBag`: the sum or the mean of each bag of ids."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .. import _compat
from .._keys.bags import BagInput, read_call, split_bags
from ._module import EmbeddingModule


class HashEmbeddingBag(EmbeddingModule):
    """`torch.nn.EmbeddingBag` for raw ids. It takes the options of `HashEmbedding`.

    An id without a row, or a null, adds nothing to its bag and does not count in the mean.

    Args:
        embedding_dim: The width of a row.
        mode: "sum" or "mean".
        include_last_offset: Whether `offsets` ends with the number of ids.
    """

    def __init__(
        self,
        embedding_dim: int,
        mode: str = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(embedding_dim, **options)
        self.mode = mode
        self._is_mean()
        self.include_last_offset = include_last_offset

    def forward(self, ids: Any, offsets: Any = None, per_sample_weights: Any = None) -> Tensor:
        """Returns a row for each bag.

        Args:
            ids: A vector with `offsets`. Without them: a matrix, a list of lists, a jagged tensor,
                or a column of lists from Arrow, Polars or pandas.
            offsets: Where each bag starts.
            per_sample_weights: A factor for each id, flat or in the same bags. Needs `mode="sum"`.
        """
        if self._can_trace():
            flat, bounds = split_bags(ids) if offsets is None else (ids, offsets)
            tensors = all(
                each is None or (isinstance(each, Tensor) and not each.is_nested)
                for each in (bounds, per_sample_weights)
            )
            if tensors and (keys := self._traced_keys(flat)) is not None:
                has_end = offsets is None or self.include_last_offset
                mode = "mean" if self._is_mean() else "sum"
                return self._embed_in_graph(keys, mode, bounds, has_end, per_sample_weights)
        return self._pool(ids, offsets, per_sample_weights)

    @_compat.never_traced
    def _pool(self, ids: Any, offsets: Any, weights: Any) -> Tensor:
        return self._embed(*self._read_bags(ids, offsets, weights))

    def _read_bags(self, ids: Any, offsets: Any, weights: Any) -> tuple[Any, BagInput]:
        return read_call(ids, offsets, weights, self.include_last_offset, self._is_mean())

    def _is_mean(self) -> bool:
        if self.mode not in ("sum", "mean"):
            raise ValueError(f"mode must be 'sum' or 'mean', not {self.mode!r}")
        return self.mode == "mean"

    def extra_repr(self) -> str:
        last = ", include_last_offset=True" if self.include_last_offset else ""
        return f"{super().extra_repr()}, mode={self.mode!r}{last}"
