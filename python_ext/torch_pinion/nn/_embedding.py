"""`HashEmbedding`: a row for each id."""

from typing import Any

from torch import Tensor

from .._keys.bags import for_each_id
from ._module import EmbeddingModule


class HashEmbedding(EmbeddingModule):
    """An embedding indexed by raw ids of any kind that `HashMap` takes.

    In training, a new id gets a row. An id without a row, or a null, gives zeros and no gradient.
    `weight` stays one parameter, whose row i belongs to `keys()[i]`.

    Args:
        embedding_dim: The width of a row.
        padding_idx: An id of any kind that is treated as a null.
        sparse: Give `weight` sparse gradients, so that a step costs only the rows it used.
        device: Where the weight and the keys live.
        dtype: The weight's dtype.
        seed: A new row depends only on this and on its id. By default it is drawn from PyTorch's
            generator.
        init_std: The standard deviation of a new row, which is normal with mean 0. An
            initializer from `torch.nn.init` replaces that distribution.
        min_count: An id gets its row in the training call that brings its occurrences to this.
        max_rows: Once there are this many, a new id takes the row of another.
        eviction: Whose row that is: with "lru" the least recently used id's, and with "lfu" the
            least often used one's.
    """

    def forward(self, ids: Any) -> Tensor:
        """Returns a row for each id, in the ids' shape. Jagged ids give a jagged result."""
        return for_each_id(ids, self._rows_of)

    def _rows_of(self, ids: Any) -> Tensor:
        if (keys := self._traced_keys(ids)) is None:
            return self._embed(ids, None)
        return self._embed_in_graph(keys).view(*keys.items.shape, self.embedding_dim)
