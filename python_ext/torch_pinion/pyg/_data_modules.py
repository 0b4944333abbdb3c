"""Makes PyG's Lightning data modules use Pinion's loaders when they are given Pinion's sampler.

PyG's own loaders read nodes by position, and give a trainer no way to set the sampler's epoch.
"""

import functools
import inspect
from types import ModuleType
from typing import Any

from ._link_loader import LinkNeighborLoader
from ._node_loader import NeighborLoader
from ._sampler import NeighborSampler

_LINK_NAMES = {
    "input_edges": "edge_label_index",
    "input_labels": "edge_label",
    "input_time": "edge_label_time",
}


def patch_data_modules(module: ModuleType) -> None:
    _load_with(module.LightningNodeData, NeighborLoader, "node_sampler", {})
    _load_with(module.LightningLinkData, LinkNeighborLoader, "link_sampler", _LINK_NAMES)


def _load_with(cls: Any, loader: Any, sampler_name: str, renamed: dict[str, str]) -> None:
    original = cls.dataloader

    @functools.wraps(original)
    def dataloader(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(self, *args, **kwargs).arguments
        if not isinstance(sampler := given.pop(sampler_name, None), NeighborSampler):
            return original(self, *args, **kwargs)
        data, options = given.pop("self").data, given.pop("kwargs", {})
        options |= {renamed.get(name, name): value for name, value in given.items()}
        return loader(data, None, neighbor_sampler=sampler, **options)

    cls.dataloader = dataloader
