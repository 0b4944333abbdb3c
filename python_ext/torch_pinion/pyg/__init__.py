"""PyG's loaders, on raw ids or positions. Only this part of Pinion needs `torch_geometric`."""

from .. import _compat
from ._data_modules import patch_data_modules
from ._link_loader import LinkNeighborLoader
from ._node_loader import NeighborLoader
from ._positions import to_positions
from ._sampler import NeighborSampler
from ._store import HashFeatureStore

__all__ = [
    "HashFeatureStore",
    "LinkNeighborLoader",
    "NeighborLoader",
    "NeighborSampler",
    "to_positions",
]

_compat.when_imported("torch_geometric.data.lightning.datamodule", patch_data_modules)
