"""Trains a graph network, in mini-batches whose nodes are raw ids, on the `pinion` device."""

import argparse
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch_pinion as pinion
from batches import Batch, Sampler, copy_ahead
from graphs import Graph, generate, read_cora
from torch import Tensor, nn

TRAINING_NODES_PER_CLASS = 20
FANOUT = 10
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
        hidden = self.first(batch.features)[batch.first_layer].mean(dim=1).relu()
        scores: Tensor = self.second(self.dropout(hidden))[batch.second_layer].mean(dim=1)
        return scores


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


def run(
    graph: Graph,
    training_ids: Tensor,
    test_ids: Tensor,
    device: torch.device,
    epochs: int,
    seed: int,
) -> Result:
    sampler = Sampler(graph, FANOUT, seed, pin=device.type != "cpu")
    torch.manual_seed(seed)
    network = Network(graph.features.size(1), int(graph.labels.max()) + 1).to(device)
    torch.manual_seed(seed + 1)  # so that dropout draws the same numbers on either device
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01, weight_decay=5e-4)

    rows = 0
    start = time.perf_counter()
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in copy_ahead(sampler.batches(training_ids, TRAINING_BATCH), device):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(network(batch), batch.labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            rows += len(batch.features)
        if epoch == 1 or epoch % 10 == 0 or epoch == epochs:
            print(f"epoch {epoch:3}/{epochs}  loss {sum(losses) / len(losses):.4f}", flush=True)
    seconds = time.perf_counter() - start

    network.eval()
    with torch.no_grad():
        correct = sum(
            int((network(batch).argmax(dim=1) == batch.labels).sum())
            for batch in copy_ahead(sampler.batches(test_ids, TEST_BATCH), device)
        )
    return Result(correct / len(test_ids), rows / seconds)


def report_memory() -> None:
    mib = 2**20
    pinned = pinion.pinned_stats()
    print(
        f"device memory  {torch.accelerator.max_memory_allocated() / mib:.1f} MiB peak live, "
        f"{torch.accelerator.max_memory_reserved() / mib:.1f} MiB peak reserved"
    )
    print(
        f"pinned memory  {pinned['peak_requested_bytes'] / mib:.1f} MiB peak live, "
        f"{pinned['reserved_bytes'] / mib:.1f} MiB reserved, "
        f"{pinned['locked_bytes'] / mib:.1f} MiB locked"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="cora.zip; without it a graph is generated")
    parser.add_argument("--device", choices=["pinion", "cpu"], default="pinion")
    parser.add_argument("--driver", default="host", help="a built-in name or a library's path")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")

    try:
        if args.device == "pinion":
            pinion.register(args.driver)
    except (RuntimeError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    try:
        graph = read_cora(args.data) if args.data else generate()
        training_ids, test_ids = split(graph, args.seed)
    except ValueError as error:
        parser.exit(1, f"cannot use {args.data}: {error}\n")

    print(f"Training on {args.device}, with {graph.description}")
    print(
        f"{len(graph.ids):,} nodes, {len(graph.edges):,} edges, {graph.features.size(1):,} features"
    )
    result = run(graph, training_ids, test_ids, torch.device(args.device), args.epochs, args.seed)
    print(f"test accuracy  {result.accuracy:.1%}")
    print(f"throughput     {result.rows_per_second:,.0f} feature rows a second, sampling included")
    if args.device == "pinion":
        report_memory()


if __name__ == "__main__":
    main()
