"""Tables and embeddings in a `torch.distributed` group, and their checkpoints."""

from typing import TYPE_CHECKING, Any

from ._embeddings import ShardedHashEmbedding, ShardedHashEmbeddingBag, exclude_shards
from ._sharded import ShardedHashTensor

__all__ = [
    "LoadPlanner",
    "ShardedHashEmbedding",
    "ShardedHashEmbeddingBag",
    "ShardedHashTensor",
    "exclude_shards",
]

if TYPE_CHECKING:
    from ._planner import LoadPlanner
else:

    def __getattr__(name: str) -> Any:
        if name == "LoadPlanner":  # imports torch.distributed.checkpoint, which is slow
            from ._planner import LoadPlanner

            return LoadPlanner
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
