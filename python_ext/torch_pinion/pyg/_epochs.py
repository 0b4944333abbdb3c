"""Lets trainers set a seeded loader's epoch.

They do not call the loader's `set_epoch`. Lightning calls its sampler's. Accelerate makes a new
loader from this one's parts, and calls the sampler's or the dataset's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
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


class Pass:
    """A loader's iterator, which starts again if the epoch is set before its first batch is taken.

    When it resumes a run, Lightning makes the iterator first, and its workers start at once.
    """

    def __init__(self, start: Callable[[], Any], epoch: Callable[[], int | None]) -> None:
        self._start, self._epoch = start, epoch
        self._started_in = epoch()  # None after the first batch
        self._batches = start()

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Pass:
        return self

    def __next__(self) -> Any:
        if self._started_in is not None and self._started_in != self._epoch():
            self._batches = None  # ends its workers
            self._batches = self._start()
        self._started_in = None
        return next(self._batches)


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
