"""Trains a graph network, in mini-batches whose nodes are raw ids, on the `pinion` device."""

import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import torch_pinion as pinion

from .batches import Batch, Batches, gatherer
from .graphs import Graph

TRAINING_NODES_PER_CLASS = 20
TRAINING_BATCH = 32
TEST_BATCH = 512


class Network(nn.Module):
    """Two graph convolutions, each the mean over a node and a sample of its neighbours."""

    def __init__(self, width: int, classes: int, hidden: int = 64) -> None:
        super().__init__()
        self.first = nn.Linear(width, hidden)
        self.second = nn.Linear(hidden, classes)
        self.dropout = nn.Dropout(0.5)

    def forward(self, batch: Batch) -> Tensor:
        hidden = average(self.first(batch.features), batch.edge_index, batch.near_nodes).relu()
        near_edges = batch.edge_index[:, : batch.near_edges]
        return average(self.second(self.dropout(hidden)), near_edges, len(batch.labels))


def average(rows: Tensor, edge_index: Tensor, count: int) -> Tensor:
    """The mean of each of the first `count` rows and its neighbours."""
    sources, targets = edge_index
    sums = rows[:count].index_add(0, targets, rows.index_select(0, sources))
    return sums.div(1 + targets.bincount(minlength=count)[:, None])


@dataclass
class Result:
    accuracy: float
    rows_per_second: float


def split(graph: Graph, seed: int) -> tuple[Tensor, Tensor]:
    """The ids to train on, a few of each class, and the rest to test on."""
    order = torch.randperm(len(graph.ids), generator=torch.Generator().manual_seed(seed))
    ids, labels = graph.ids[order], graph.labels[order]
    chosen = torch.zeros(len(ids), dtype=torch.bool)
    for label in labels.unique():
        chosen[(labels == label).nonzero()[:TRAINING_NODES_PER_CLASS]] = True
    if chosen.all():
        raise ValueError(
            f"no class has over {TRAINING_NODES_PER_CLASS} nodes, so none is left to test"
        )
    return ids[chosen], ids[~chosen]


def train_epoch(
    network: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[Batch]
) -> tuple[float, int]:
    """Returns the mean loss, and the number of feature rows."""
    losses, rows = [], 0
    for batch in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(network(batch), batch.labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        rows += len(batch.features)
    return sum(losses) / len(losses), rows


@torch.no_grad()
def count_correct(network: nn.Module, batches: Iterable[Batch]) -> int:
    network.eval()
    return sum(int((network(batch).argmax(dim=1) == batch.labels).sum()) for batch in batches)


def run(
    graph: Graph,
    training_ids: Tensor,
    test_ids: Tensor,
    device: torch.device,
    epochs: int,
    seed: int,
) -> Result:
    batches = Batches(graph, gatherer(graph, pin=device.type != "cpu"), seed)
    torch.manual_seed(seed)
    network = Network(graph.features.size(1), int(graph.labels.max()) + 1).to(device)
    torch.manual_seed(seed + 1)  # so that dropout draws the same numbers on either device
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01, weight_decay=5e-4)

    # One iterator for all epochs, so that each epoch's first batch is prefetched too.
    steps = -(-len(training_ids) // TRAINING_BATCH)
    every = (b for n in range(epochs) for b in batches.epoch(n, training_ids, TRAINING_BATCH))
    loaded = iter(pinion.data.Prefetcher(every, device))
    rows = 0
    start = time.perf_counter()
    for epoch in range(1, epochs + 1):
        loss, count = train_epoch(network, optimizer, itertools.islice(loaded, steps))
        rows += count
        if epoch == 1 or epoch % 10 == 0 or epoch == epochs:
            print(f"epoch {epoch:3}/{epochs}  loss {loss:.4f}", flush=True)
    seconds = time.perf_counter() - start

    tests = pinion.data.Prefetcher(batches.epoch(0, test_ids, TEST_BATCH), device)
    return Result(count_correct(network, tests) / len(test_ids), rows / seconds)
