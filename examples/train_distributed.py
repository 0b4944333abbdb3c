"""Trains the demo's network with DDP, with each rank holding a shard of the features.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_distributed.py
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch_pinion as pinion
from torch import Tensor, nn
from torch_pinion._demo.batches import Batches
from torch_pinion._demo.graphs import generate, read_cora
from torch_pinion._demo.train import (
    TEST_BATCH,
    TRAINING_BATCH,
    Network,
    count_correct,
    split,
    train_epoch,
)


def share_of(ids: Tensor) -> Tensor:
    """Equal shares, as every rank must take as many steps. A few ids may be left out."""
    ranks = dist.get_world_size()
    return ids[: len(ids) // ranks * ranks][dist.get_rank() :: ranks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="cora.zip; without it a graph is generated")
    parser.add_argument("--driver", default="host", help="a built-in name or a library's path")
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args()
    try:
        graph = read_cora(args.data) if args.data else generate()
        training_ids, test_ids = split(graph, seed=0)
    except ValueError as error:
        parser.exit(1, f"cannot use {args.data}: {error}\n")

    pinion.register(args.driver)
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    training_ids, test_ids = share_of(training_ids), share_of(test_ids)
    features = pinion.distributed.ShardedHashTensor(
        graph.ids[rank::ranks], graph.features[rank::ranks]
    )
    batches = Batches(graph, features.get, seed=rank)

    torch.manual_seed(rank)
    device = torch.device("pinion")
    network = Network(graph.features.size(1), int(graph.labels.max()) + 1).to(device)
    parallel = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01, weight_decay=5e-4)
    for epoch in range(args.epochs):
        steps = batches.epoch(epoch, training_ids, max(TRAINING_BATCH // ranks, 1))
        train_epoch(parallel, optimizer, pinion.data.Prefetcher(steps, device))

    tests = pinion.data.Prefetcher(batches.epoch(0, test_ids, TEST_BATCH), device)
    correct = torch.tensor(count_correct(network, tests), device=device)
    dist.all_reduce(correct)
    print(f"rank {rank} holds {len(features.local_values):,} of {len(features):,} rows")
    if rank == 0:
        print(f"test accuracy  {correct.item() / (ranks * len(test_ids)):.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
