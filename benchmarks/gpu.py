"""Measures lookups, training steps, a cache and copies on a GPU. See docs/benchmarks.md."""

import argparse
import ctypes
import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch_pinion as pinion
from embedding_trainers import STOCK, median_steps, pinion_trainer, stock_trainer
from embedding_workload import WIDTH, Workload, draw_gradient, draw_rows, random_ids, time_steps
from peers import address_of, length_of
from report import compare, race, show
from torch import Tensor

BAG = 16
BATCHES = 8
TABLES = 26
BUCKET_BYTES = 64


def check(error: int) -> None:
    if error != 0:
        raise SystemExit(f"a peer failed with CUDA error {error}")


def finished(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        result = function(*args)
        torch.accelerator.synchronize()
        return result

    return call


def measure_lookups(peers: ctypes.CDLL, args: argparse.Namespace) -> None:
    keys = torch.randint(-(2**63), 2**63 - 1, (args.keys,), device=args.device)
    table, ordered = pinion.HashMap(keys), keys.sort().values
    lines = table._parts()[0]  # as large as the table's
    queries = [
        keys[torch.randint(args.keys, (args.queries,), device=args.device)]
        for _ in range(args.rounds + 1)
    ]
    if not keys[table.find(queries[0])].equal(queries[0]):
        raise SystemExit("the table gave wrong rows")

    def bare_reads(query: Tensor) -> Tensor:
        out = torch.empty_like(query)
        pointers = address_of(lines), length_of(lines), address_of(query), length_of(query)
        check(peers.random_reads(*pointers, address_of(out)))
        return out

    runners: dict[str, Callable[[Tensor], Tensor]] = {
        "Pinion": table.find,
        "searchsorted": functools.partial(torch.searchsorted, ordered),
        "bare reads": bare_reads,
    }
    times = race({name: finished(run) for name, run in runners.items()}, queries)
    compare("Lookup, all hits", times, "searchsorted", faster=5)
    compare("Lookup, all hits", times, "bare reads", within=1.5)


def needed_bytes(workload: Workload, rows: Tensor) -> int:
    """What a row-wise step must read and write, if it reads each distinct row once in each half."""
    distinct = sum(len(own.unique()) for own in rows.flatten(0, 1)) // workload.batches
    ids, row = workload.tables * workload.ids, 4 * workload.width
    results_and_gradients = 2 * ids // workload.bag * row
    return 8 * ids + results_and_gradients + distinct * (BUCKET_BYTES + 3 * row + 2 * 4)


def measure_steps(args: argparse.Namespace) -> None:
    one = Workload(args.rows, args.ids, BATCHES, fused=True)
    for label, bag in (("Adagrad step, single ids", 1), (f"Adagrad step, bags of {BAG}", BAG)):
        workload = replace(one, bag=bag)
        rows, gradient = draw_rows(workload), draw_gradient(workload).to(args.device)
        turns = {
            "Pinion": pinion_trainer(workload, rows, gradient).turn,
            STOCK: stock_trainer(workload, rows, gradient).turn,
        }
        compare(label, median_steps(turns, args.rounds), STOCK, faster=1)
    one = replace(one, optimizer="row-wise Adagrad")
    keys, ids = max(args.rows // TABLES, 1), max(args.ids // 32, 1)
    measure_traffic("Row-wise step, one table", one, args)
    measure_traffic(
        f"Row-wise step, {TABLES} tables",
        replace(one, tables=TABLES, keys=keys, ids=ids, width=16),
        args,
    )


def measure_traffic(label: str, workload: Workload, args: argparse.Namespace) -> None:
    """The peer is one copy on the device that reads and writes as many bytes as the step needs."""
    rows, gradient = draw_rows(workload), draw_gradient(workload).to(args.device)
    size = needed_bytes(workload, rows)
    source, target = torch.zeros(2, size // 2, dtype=torch.uint8, device=args.device)
    peer = f"moving {size / 1e6:.1f} MB"
    turns = {
        "Pinion": pinion_trainer(workload, rows, gradient).turn,
        peer: lambda: time_steps(finished(target.copy_), [source] * BATCHES),
    }
    compare(label, median_steps(turns, args.rounds), peer, within=10)


def measure_cache(args: argparse.Namespace) -> None:
    """With 5% of the rows cached. The peer gathers into pinned memory, and copies that."""
    keys = random_ids(args.rows)
    table = pinion.HashTensor(keys, torch.randn(args.rows, WIDTH))
    cache = pinion.CachedHashTensor(table, args.device, max(args.rows // 20, 1))
    queries = keys[draw_rows(Workload(args.rows, args.ids, 11 * args.rounds + 1))[:, 0]]
    for query in queries[args.rounds + 1 :]:
        cache[query]
    pinned = torch.empty(args.ids, WIDTH, pin_memory=True)
    if args.device == "pinion":
        pinned = pinion.pinned_empty(pinned.shape)
    runners: dict[str, Callable[[Tensor], Tensor]] = {
        "Pinion": cache.get,
        "gather and copy": lambda query: table.get(query, out=pinned).to(
            args.device, non_blocking=True
        ),
    }
    times = race(
        {name: finished(run) for name, run in runners.items()}, list(queries[: args.rounds + 1])
    )
    compare("Cached rows", times, "gather and copy", faster=1)


def measure_copies(peers: ctypes.CDLL, args: argparse.Namespace) -> None:
    host = pinion.pinned_empty((args.mib << 10, 1024), torch.uint8).zero_()
    device = torch.empty_like(host, device="pinion")

    def measure(label: str, target: Tensor, source: Tensor) -> None:
        size = ctypes.c_size_t(host.nbytes)
        runners = {
            "Pinion": finished(lambda _: target.copy_(source, non_blocking=True)),
            "cudaMemcpyAsync": lambda _: check(peers.plain_copy(size, source is host)),
        }
        compare(label, race(runners, [host] * (args.rounds + 1)), "cudaMemcpyAsync", faster=0.95)

    measure("Pinned upload, each KiB", device, host)
    measure("Pinned download, each KiB", host, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="libpinion_bench_gpu_peers.so")
    parser.add_argument("--driver", default="cuda")
    parser.add_argument("--device", choices=["cuda", "pinion"], default="cuda", help="of tables")
    parser.add_argument("--keys", type=int, default=100_000_000)
    parser.add_argument("--queries", type=int, default=20_000_000)
    parser.add_argument("--rows", type=int, default=4_000_000, help="of the embedding")
    parser.add_argument("--ids", type=int, default=65_536, help="of one training step")
    parser.add_argument("--mib", type=int, default=256, help="the size of a copy")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    if min(args.keys, args.queries, args.rows, args.ids, args.mib, args.rounds) < 1:
        parser.error("sizes and rounds must be at least 1")
    if args.ids % BAG:
        parser.error(f"ids must be a multiple of {BAG}")

    peers = ctypes.CDLL(str(args.peers.resolve()))
    torch.manual_seed(0)
    print(
        f"{args.keys:,} random int64 keys, {args.queries:,} queries; steps on {args.ids:,} ids of "
        f"{args.rows:,}. Median wall time for each query or step."
    )
    show("", "Pinion", "Peer", "Ratio", "Target", "")
    if args.device == "cuda":  # while that is still the process's accelerator
        measure_lookups(peers, args)
        measure_steps(args)
        measure_cache(args)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Pinion is now this process's only accelerator")
        pinion.register(args.driver)
    if args.device == "pinion":
        measure_lookups(peers, args)
        measure_steps(args)
        measure_cache(args)
    measure_copies(peers, args)


if __name__ == "__main__":
    main()
