"""PyG's loaders, on raw ids or positions. Only this part of Pinion needs `torch_geometric`."""

from ._loaders import LinkNeighborLoader, NeighborLoader
from ._sampler import NeighborSampler
from ._store import HashFeatureStore

__all__ = ["HashFeatureStore", "LinkNeighborLoader", "NeighborLoader", "NeighborSampler"]
