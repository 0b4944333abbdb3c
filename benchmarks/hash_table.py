"""Measures `HashMap` beside its peers, in one run. See docs/benchmarks.md."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch_pinion as pinion
from peers import BoostMap, Peers
from torch import Tensor

try:
    import pandas as pd
except ImportError:
    pd = None

Find = Callable[[Tensor], Any]


@dataclass
class Case:
    """Random keys, and query sets that are each used once, so that none is in the cache."""

    keys: Tensor
    hits: list[Tensor]
    half_misses: list[Tensor]


def make_case(key_count: int, query_count: int, rounds: int) -> Case:
    rng = np.random.default_rng(key_count)

    def random_words(count: int) -> Tensor:
        return torch.from_numpy(rng.integers(-(2**63), 2**63, count))

    def sample() -> Tensor:
        return keys[torch.from_numpy(rng.integers(0, key_count, query_count))]

    def with_misses(query: Tensor) -> Tensor:
        return query.where(random_words(query_count) < 0, random_words(query_count))

    keys = random_words(key_count)
    hits = [sample() for _ in range(rounds + 1)]
    return Case(keys, hits, [with_misses(sample()) for _ in range(rounds + 1)])


def race(runners: dict[str, Find], inputs: Sequence[Tensor]) -> dict[str, float]:
    """Median nanoseconds for each element. Runners take turns, so that noise hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for tensor, (name, run) in itertools.product(inputs, runners.items()):
        start = time.perf_counter_ns()
        result = run(tensor)
        times[name].append((time.perf_counter_ns() - start) / len(tensor))
        del result  # outside the timing
    return {name: statistics.median(series[1:]) for name, series in times.items()}


def finders(keys: Tensor, peers: Peers, with_pandas: bool) -> dict[str, Find]:
    found: dict[str, Find] = {"Pinion": pinion.HashMap(keys).find}
    if peers.has_boost:
        found["Boost"] = BoostMap(peers, keys).find
    if with_pandas and pd is not None:
        index = pd.Index(keys.numpy())
        found["pandas"] = lambda query: index.get_indexer(query.numpy())
    return found


def check_agreement(runners: dict[str, Find], query: Tensor) -> None:
    expected = runners["Pinion"](query)
    for name, find in runners.items():
        if not torch.equal(torch.as_tensor(find(query)), expected):
            raise SystemExit(f"{name} and Pinion found different rows")


def show(label: str, ours: str, peer: str, ratio: str, target: str, verdict: str) -> None:
    print(f"{label:<26}{ours:>10}  {peer:<28}{ratio:<18}{target:<9}{verdict}", flush=True)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def compare(
    label: str, times: dict[str, float], peer: str, *, faster: float = 0, within: float = 0
) -> None:
    """Prints one row: the target is to be `faster` times as fast, or `within` times the time."""
    ours = times["Pinion"]
    target = f">= {faster:g}x" if faster else f"<= {within:g}x"
    if peer not in times:
        show(label, f"{ours:.2f} ns", f"{peer}: not installed", "", target, "skipped")
        return
    ratio = times[peer] / ours if faster else ours / times[peer]
    show(
        label,
        f"{ours:.2f} ns",
        f"{peer}: {times[peer]:.2f} ns",
        f"{ratio:.2f}x {'as fast' if faster else 'the time'}",
        target,
        verdict(ratio >= faster if faster else ratio <= within),
    )


def measure_lookups(case: Case, peers: Peers) -> None:
    runners = finders(case.keys, peers, with_pandas=True)
    check_agreement(runners, case.half_misses[0])
    lines = pinion.HashMap(case.keys)._table  # the same size and kind of pages as the table's
    bare: dict[str, Find] = {"bare reads": lambda query: peers.random_reads(lines, query)}
    hits = race(runners | bare, case.hits)
    compare("Lookup, all hits", hits, "Boost", faster=3)
    compare("Lookup, all hits", hits, "pandas", faster=8)
    compare("Lookup, all hits", hits, "bare reads", within=2)
    compare("Lookup, half misses", race(runners, case.half_misses), "Boost", faster=2)


def measure_build(keys: Tensor, peers: Peers, rounds: int) -> None:
    builders: dict[str, Find] = {"Pinion": pinion.HashMap}
    if peers.has_boost:
        builders["Boost"] = lambda keys: BoostMap(peers, keys)
    compare("Build", race(builders, [keys] * (rounds + 1)), "Boost", faster=4)
    size = pinion.HashMap(keys).nbytes / len(keys)
    show("Table size, keys included", f"{size:.2f} B", "", "", "<= 28 B", verdict(size <= 28))


def measure_small(case: Case, peers: Peers) -> None:
    times = race(finders(case.keys, peers, with_pandas=False), case.hits)
    compare(f"Lookup, {len(case.keys):,} keys", times, "Boost", faster=1)


def measure_large(large: Case, base: Case, rounds: int) -> None:
    peer = f"{len(base.keys):,} keys"
    size = f"{len(large.keys):,} keys"

    def at_both_sizes(label: str, measure: Callable[[Case], dict[str, float]]) -> None:
        times = {peer: measure(base)["Pinion"], "Pinion": measure(large)["Pinion"]}
        compare(f"{label}, {size}", times, peer, within=1.5)

    at_both_sizes(
        "Lookup", lambda case: race({"Pinion": pinion.HashMap(case.keys).find}, case.hits)
    )
    at_both_sizes(
        "Build", lambda case: race({"Pinion": pinion.HashMap}, [case.keys] * (rounds + 1))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="libpinion_bench_peers.so")
    parser.add_argument("--keys", type=int, default=10_000_000)
    parser.add_argument("--small", type=int, default=100_000)
    parser.add_argument(
        "--large", type=int, default=100_000_000, help="needs 40 bytes a key; 0 skips"
    )
    parser.add_argument("--queries", type=int, default=1_000_000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15, help="for lookups; builds get a third")
    args = parser.parse_args()
    if min(args.keys, args.small, args.queries, args.threads, args.rounds) < 1:
        parser.error("sizes, threads and rounds must be at least 1")

    torch.set_num_threads(args.threads)
    peers = Peers(args.peers)
    build_rounds = max(args.rounds // 3, 1)
    print(
        f"{args.keys:,} random int64 keys, {args.queries:,} queries, {args.threads} threads. "
        "Median wall time for each key or query."
    )
    show("", "Pinion", "Peer", "Ratio", "Target", "")
    case = make_case(args.keys, args.queries, args.rounds)
    measure_lookups(case, peers)
    measure_build(case.keys, peers, build_rounds)
    measure_small(make_case(args.small, args.queries, args.rounds), peers)
    if args.large > 0:
        measure_large(make_case(args.large, args.queries, args.rounds), case, build_rounds)


if __name__ == "__main__":
    main()
