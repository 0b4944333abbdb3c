"""Mini-batches of raw ids: sampled on the CPU, gathered into pinned memory, copied ahead."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch_pinion as pinion
from graphs import Graph
from torch import Tensor


class Batch(NamedTuple):
    features: Tensor  # [nodes, width]
    # For each node of a layer's output, the rows of its input that are it and its neighbours.
    first_layer: Tensor
    second_layer: Tensor
    labels: Tensor


class Sampler:
    def __init__(self, graph: Graph, fanout: int, seed: int, pin: bool) -> None:
        self.features = pinion.HashTensor(graph.ids, graph.features)
        self.labels = pinion.HashTensor(graph.ids, graph.labels)
        self.fanout = fanout
        self.pin = pin
        self.generator = torch.Generator().manual_seed(seed)

        # Edges run both ways, and each node has one to itself, so that none lacks neighbours.
        loops = torch.stack([graph.ids, graph.ids], dim=1)
        sources, targets = torch.cat([graph.edges, graph.edges.flip(1), loops]).unbind(1)
        rows = self.labels.find(sources)
        degrees = rows.bincount()
        self.neighbours = targets[rows.argsort(stable=True)]
        self.spans = pinion.HashTensor(
            graph.ids, torch.stack([degrees.cumsum(0) - degrees, degrees], dim=1)
        )

    def batches(self, ids: Tensor, size: int) -> Iterator[Batch]:
        for seeds in ids[torch.randperm(len(ids), generator=self.generator)].split(size):
            near, second_layer = self._expand(seeds)
            far, first_layer = self._expand(near)
            features = torch.empty(len(far), self.features.size(1), pin_memory=self.pin)
            self.features.get(far, out=features)
            rest = (first_layer, second_layer, self.labels[seeds])
            yield Batch(features, *(part.pin_memory() if self.pin else part for part in rest))

    def _expand(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The distinct ids within one sampled hop, and where each id and its sample are in them."""
        start, degree = self.spans[ids].split(1, dim=1)
        picks = torch.randint(2**31, (len(ids), self.fanout), generator=self.generator) % degree
        reached = torch.cat([ids[:, None], self.neighbours[start + picks]], dim=1)
        distinct = reached.unique()
        return distinct, pinion.HashMap(distinct).find(reached)


def copy_ahead(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    """Yields the batches on `device`. Each is copied while the one before it is in use."""
    if device.type == "cpu":
        yield from batches
        return
    copies = torch.Stream(device)
    compute = torch.accelerator.current_stream(device)

    def hand_over(batch: Batch, copied: torch.Event) -> Batch:
        compute.wait_event(copied)
        for part in batch:
            part.record_stream(compute)
        return batch

    waiting = None
    for batch in batches:
        with copies:
            started = Batch(*(part.to(device, non_blocking=True) for part in batch))
        copied = copies.record_event()
        if waiting is not None:
            yield hand_over(*waiting)
        waiting = (started, copied)
    if waiting is not None:
        yield hand_over(*waiting)
