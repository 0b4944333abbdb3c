"""Measures the neighbour sampler beside DGL's and pyg-lib's. See docs/benchmarks.md."""

import argparse
import contextlib
import functools
import time
from pathlib import Path
from typing import Any

import graph_peers
import torch
import torch_pinion as pinion
from embedding_workload import Turn, median_times, random_ids
from graph_peers import FANOUTS, SEEDS, Contender, Shape
from peer_process import Peer
from report import compare, peak_resident_bytes, resident_bytes, show, verdict
from torch import Tensor

STREAM = 1000


class Pinion(Contender):
    """It gets raw ids, where the peers get positions."""

    def load(self, fields: dict[str, Any]) -> None:
        super().load(fields)
        self.ids = random_ids(self.shape.nodes)
        self.ends = self.ids[self.ends]

    def make(self) -> Any:
        times = self.times if self.shape.timed else None
        return pinion.data.NeighborSampler(self.ends, FANOUTS, edge_time=times)

    def named(self, seeds: Tensor) -> Tensor:
        return self.ids[seeds]

    def sample(self, seeds: Tensor, times: Tensor) -> int:
        return len(self.graph.sample(seeds, time=times if self.shape.timed else None).edge_ids)

    def stream(self) -> list[float]:
        self.graph = None
        start = time.perf_counter_ns()
        self.graph = pinion.data.NeighborSampler(self.ends[:, :0], FANOUTS)
        for batch in self.ends.tensor_split(STREAM, dim=1):
            self.graph.add_edges(batch)
        return [time.perf_counter_ns() - start]


def measure_memory(label: str, ours: Pinion) -> None:
    ours.graph = None
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    ours.build()
    sizes = resident_bytes(), peak_resident_bytes()
    ours.stream()
    held, peak, streamed = (
        (size - before) / ours.shape.edges for size in (*sizes, resident_bytes())
    )
    note = f"After batches: {streamed:.1f} B"
    show(f"{label}: memory", f"{held:.1f} B", note, "for each edge", "<= 12", verdict(held <= 12))
    show(f"{label}: peak", f"{peak:.1f} B", "", "for each edge", "<= 24", verdict(peak <= 24))


def measure(shape: Shape, peers: dict[str, Peer], rounds: int) -> None:
    label = ("Power law" if shape.power_law else "Uniform") + ", timed" * shape.timed
    names = ["pyg-lib"] if shape.timed else ["DGL", "pyg-lib"]
    peers = {name: peer for name, peer in peers.items() if name in names}
    ours = Pinion()
    ours.load(vars(shape))
    for peer in peers.values():
        peer.call("load", vars(shape))
    if not shape.timed:
        measure_memory(label, ours)

    turns: dict[str, Turn] = {} if shape.timed else {"stream": ours.stream}
    turns |= {name: functools.partial(peer.turn, "build") for name, peer in peers.items()}
    times = median_times(turns | {"Pinion": ours.build}, rounds)
    for name in names:
        compare(f"{label}: build", times, name, faster=1)
    if not shape.timed:
        streamed = {"Pinion": times["stream"], "One build": times["Pinion"]}
        compare(f"{label}: {STREAM:,} batches", streamed, "One build", within=3)

    times = median_times(
        {"Pinion": ours.turn} | {name: peer.turn for name, peer in peers.items()}, rounds
    )
    for name in names:
        compare(f"{label}: an edge", times, name, faster=4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dgl-python", help="a Python that has DGL; without it, skipped")
    parser.add_argument("--pyg-lib-python", help="the same for pyg-lib")
    parser.add_argument("--nodes", type=int, default=2_000_000)
    parser.add_argument("--edges", type=int, default=30_000_000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if min(args.nodes, args.edges, args.threads, args.rounds) < 1:
        parser.error("sizes, threads and rounds must be at least 1")

    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    print(
        f"{args.nodes:,} nodes and {args.edges:,} edges; {SEEDS:,} seeds, with fan-outs {FANOUTS}; "
        f"{args.threads} threads. Median wall time."
    )
    show("", "Pinion", "Peer", "Ratio", "Target", "")
    with contextlib.ExitStack() as stack:
        peers = {}
        for name, python in {"DGL": args.dgl_python, "pyg-lib": args.pyg_lib_python}.items():
            if python:
                peers[name] = stack.enter_context(
                    Peer.start(name, python, graph_peers.__file__, args.threads)
                )
                peers[name].call("choose", name)
        for timed in (False, True):
            for power_law in (False, True):
                measure(Shape(args.nodes, args.edges, power_law, timed), peers, args.rounds)


if __name__ == "__main__":
    main()
