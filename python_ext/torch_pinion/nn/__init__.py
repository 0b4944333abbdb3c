"""Modules that take raw ids."""

from ._bag import HashEmbeddingBag
from ._embedding import HashEmbedding

__all__ = ["HashEmbedding", "HashEmbeddingBag"]
