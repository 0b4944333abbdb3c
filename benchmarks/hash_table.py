"""Measures `HashMap` beside its peers, in one run. See docs/benchmarks.md."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch_pinion as pinion
from peers import BoostMap, Peers
from report import check_agreement, compare, race, show, verdict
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


def finders(keys: Tensor, peers: Peers, with_pandas: bool) -> dict[str, Find]:
    found: dict[str, Find] = {"Pinion": pinion.HashMap(keys).find}
    if peers.has_boost:
        found["Boost"] = BoostMap(peers, keys).find
    if with_pandas and pd is not None:
        index = pd.Index(keys.numpy())
        found["pandas"] = lambda query: index.get_indexer(query.numpy())
    return found


def measure_lookups(case: Case, peers: Peers) -> dict[str, float]:
    runners = finders(case.keys, peers, with_pandas=True)
    check_agreement(runners, case.half_misses[0])
    lines = pinion.HashMap(case.keys)._parts()[0]  # the same size and kind of pages as the table's
    bare: dict[str, Find] = {"bare reads": lambda query: peers.random_reads(lines, query)}
    hits = race(runners | bare, case.hits)
    compare("Lookup, all hits", hits, "Boost", faster=3)
    compare("Lookup, all hits", hits, "pandas", faster=8)
    compare("Lookup, all hits", hits, "bare reads", within=1.3)
    compare("Lookup, half misses", race(runners, case.half_misses), "Boost", faster=2)
    return {name: hits[name] for name in runners}


def measure_build(keys: Tensor, peers: Peers, rounds: int) -> dict[str, float]:
    builders: dict[str, Find] = {"Pinion": pinion.HashMap}
    if peers.has_boost:
        builders["Boost"] = lambda keys: BoostMap(peers, keys)
    times = race(builders, [keys] * (rounds + 1))
    compare("Build", times, "Boost", faster=4)
    size = pinion.HashMap(keys).nbytes / len(keys)
    show("Table size, keys included", f"{size:.2f} B", "", "", "<= 28 B", verdict(size <= 28))
    return times


def measure_small(case: Case, peers: Peers) -> None:
    times = race(finders(case.keys, peers, with_pandas=False), case.hits)
    compare(f"Lookup, {len(case.keys):,} keys", times, "Boost", faster=1)


def measure_patterns(case: Case, rounds: int) -> None:
    """Each pattern's time is that of a build and a lookup of every key, in a random order."""
    count = len(case.keys)
    order = torch.randperm(count)
    patterns = {
        "sequential": torch.arange(count),
        "strided": torch.arange(count) * 4096,
        "high bits only": torch.arange(count) << (63 - count.bit_length()),
        "random": case.keys,
    }

    def runner(keys: Tensor) -> Find:
        query = keys[order]
        return lambda _: pinion.HashMap(keys).find(query)

    times = race({name: runner(keys) for name, keys in patterns.items()}, [order] * (rounds + 1))
    for name in list(patterns)[:-1]:
        compare(f"Keys: {name}", times | {"Pinion": times[name]}, "random", within=2)


def measure_growth(keys: Tensor, rounds: int) -> None:
    def grower(batches: int) -> Find:
        def grow(keys: Tensor) -> pinion.HashMap:
            table = pinion.HashMap()
            for batch in keys.chunk(batches):
                table.insert(batch)
            return table

        return grow

    runners = {f"{batches} batches": grower(batches) for batches in (10, 100, 1000)}
    times = race(runners | {"one build": pinion.HashMap}, [keys] * (rounds + 1))
    for name in runners:
        compare(f"Growing, {name}", times | {"Pinion": times[name]}, "one build", within=3)


def measure_unique(keys: Tensor, rounds: int) -> None:
    runners: dict[str, Find] = {
        "Pinion": pinion.unique,
        "torch.unique": lambda ids: torch.unique(ids, return_inverse=True),
    }
    for repeats in (1, 10, 1000):
        ids = keys[torch.randperm(len(keys)) // repeats]
        distinct, inverse = pinion.unique(ids)
        if not torch.as_tensor(distinct)[inverse].equal(ids):
            raise SystemExit("unique() does not give the ids back")
        times = race(runners, [ids] * (rounds + 1))
        compare(f"unique, each id {repeats}x", times, "torch.unique", faster=4)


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
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the first rows in")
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
    panels = {
        "Lookup, each query": measure_lookups(case, peers),
        "Build, each key": measure_build(case.keys, peers, build_rounds),
    }
    if args.chart:
        from chart import draw

        title = f"{args.keys:,} random int64 keys, {args.threads} CPU threads. Shorter is faster."
        draw(args.chart, title, panels)
    measure_patterns(case, build_rounds)
    measure_growth(case.keys, build_rounds)
    measure_unique(case.keys, build_rounds)
    measure_small(make_case(args.small, args.queries, args.rounds), peers)
    if args.large > 0:
        measure_large(make_case(args.large, args.queries, args.rounds), case, build_rounds)


if __name__ == "__main__":
    main()
