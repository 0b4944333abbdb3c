"""Modules that take raw ids."""

from ._bag import HashEmbeddingBag
from ._collection import HashEmbeddingBagCollection
from ._embedding import HashEmbedding
from ._keyed_tensor import KeyedTensor

__all__ = ["HashEmbedding", "HashEmbeddingBag", "HashEmbeddingBagCollection", "KeyedTensor"]
