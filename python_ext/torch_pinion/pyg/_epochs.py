"""Lets trainers set a seeded loader's epoch.

They do not call the loader's `set_epoch`. Lightning calls its sampler's. Accelerate makes a new
loader from this one's parts, and calls the sampler's or the dataset's.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Sampler

from ._sampler import NeighborSampler


class Indices(Sampler[int]):
    """The indices of another sampler, or of a `range` as a dataset, with a `set_epoch`."""

    def __init__(self, indices: Any, neighbors: NeighborSampler) -> None:
        self._indices, self._neighbors = indices, neighbors

    def set_epoch(self, epoch: int) -> None:
        self._neighbors.set_epoch(epoch)
        if hasattr(self._indices, "set_epoch"):
            self._indices.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[int]:
        yield from self._indices

    def __getitem__(self, position: int) -> int:
        return self._indices[position]  # type: ignore[no-any-return]

    def __getitems__(self, positions: Any) -> list[int]:
        return list(map(self._indices.__getitem__, positions))


class Shuffled(Indices):
    """Its order depends only on the seed and the epoch."""

    def __iter__(self) -> Iterator[int]:
        generator = self._neighbors._sampler._generator()
        for part in torch.randperm(len(self), generator=generator, device="cpu").split(1 << 16):
            yield from part.tolist()


def seeded_options(options: dict[str, Any], count: int, neighbors: NeighborSampler) -> Any:
    """The keywords of a `DataLoader`, for a sampler with a seed."""
    options, given = dict(options), options.get("sampler")
    if options.get("generator") is None:
        # Or each pass would draw from the global generator.
        options["generator"] = neighbors._sampler._generator()
        if options.get("shuffle") and given is None:
            options |= {"shuffle": False, "sampler": Shuffled(range(count), neighbors)}
    # Trainers must still recognise a `DistributedSampler`. The loader reads its `epoch` instead.
    if given is not None and not hasattr(given, "epoch"):
        options["sampler"] = Indices(given, neighbors)
    return options


def add_set_epoch(loader: Any, neighbors: NeighborSampler) -> None:
    vars(loader)["dataset"] = Indices(loader.dataset, neighbors)
    if not hasattr(loader.sampler, "set_epoch"):  # the `DataLoader` has made this sampler
        loader.sampler.set_epoch = neighbors.set_epoch
