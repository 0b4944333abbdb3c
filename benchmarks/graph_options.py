"""Measures what the options against leakage add to a batch of links. See docs/benchmarks.md."""

import argparse
import functools
import time
import warnings
from typing import Any

import torch
import torch_pinion as pinion
from embedding_workload import median_times, random_ids
from graph_peers import FANOUTS, LATEST, SEEDS, Contender, Shape
from pyg_peer import import_pyg
from report import compare, show

BATCHES = 16
OPTIONS: dict[str, Any] = {"exclude_label_edges": True, "filter_negatives": True}
TIME_OPTIONS: dict[str, Any] = {"strictly_before": True, "time_window": LATEST * 9 // 10}


def turn(loader: Any) -> list[float]:
    """Nanoseconds for each batch."""
    ends = [time.perf_counter_ns(), *(time.perf_counter_ns() for _ in loader)]
    return list(torch.tensor(ends).diff().tolist())


def measure(shape: Shape, fanouts: list[int], rounds: int) -> None:
    label = ("Power law" if shape.power_law else "Uniform") + ", timed" * shape.timed
    graph, ids = Contender(), random_ids(shape.nodes)
    graph.load(vars(shape))
    data = import_pyg().data.Data(edge_index=ids[graph.ends])
    chosen = torch.randint(shape.edges, (BATCHES * SEEDS // 4,))
    shared: dict[str, Any] = {"edge_label_index": data.edge_index[:, chosen]}
    if shape.timed:
        data.edge_time, shared["edge_label_time"] = graph.times, graph.times[chosen]
    sampler = pinion.pyg.NeighborSampler(
        data, fanouts, node_keys=ids, time_attr="edge_time" if shape.timed else None
    )
    shared |= {"neighbor_sampler": sampler, "neg_sampling_ratio": 1, "batch_size": SEEDS // 4}
    every = OPTIONS | (TIME_OPTIONS if shape.timed else {})
    cases = {"None": {}, **{name: {name: value} for name, value in every.items()}, "all": every}
    loaders = {
        name: pinion.pyg.LinkNeighborLoader(data, fanouts, **shared, **options)
        for name, options in cases.items()
    }
    times = median_times(
        {name: functools.partial(turn, loader) for name, loader in loaders.items()}, rounds
    )
    for name in [*every, "all"]:
        pair = {"Pinion": times[name], "Without": times["None"]}
        compare(f"{label}: {name}".ljust(38), pair, "Without", within=1.25)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2_000_000)
    parser.add_argument("--edges", type=int, default=30_000_000)
    parser.add_argument("--fanouts", type=int, nargs="+", default=FANOUTS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if min(args.nodes, args.edges, args.threads, args.rounds) < 1:
        parser.error("sizes, threads and rounds must be at least 1")

    import_pyg()
    warnings.filterwarnings("ignore", "filter_negatives")  # the first edges can have no negative
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    print(
        f"{args.nodes:,} nodes and {args.edges:,} edges; {SEEDS // 4} label edges and as many "
        f"negatives, with fan-outs {args.fanouts}; {args.threads} threads. Median wall time."
    )
    show(" " * 38, "Pinion", "Peer", "Ratio", "Target", "")
    for timed in (False, True):
        for power_law in (False, True):
            measure(Shape(args.nodes, args.edges, power_law, timed), args.fanouts, args.rounds)


if __name__ == "__main__":
    main()
