"""Measures `HashTensor` beside PyG's and pandas, in one run. See docs/benchmarks.md."""

import argparse
from collections.abc import Callable
from typing import Any

import pandas as pd
import pyarrow as pa
import torch
import torch_pinion as pinion
from pyg_peer import import_pyg
from report import check_agreement, compare, race, show
from torch import Tensor

WIDTH = 128
SMALL = 16


def random_ids(count: int) -> Tensor:
    """PyG cannot build a table whose ids span more than half of int64."""
    return torch.randint(2**62, (count,))


def measure_rows(key_count: int, row_count: int, rounds: int) -> None:
    keys, values = random_ids(key_count), torch.randn(key_count, WIDTH)
    ours, theirs = pinion.HashTensor(keys, values), import_pyg().HashTensor(keys, values)
    buffer = torch.empty(row_count, WIDTH)

    def queries(count: int, size: int) -> list[Tensor]:
        return [keys[torch.randint(key_count, (size,))] for _ in range(count + 1)]

    runners: dict[str, Callable[[Tensor], Any]] = {
        "Pinion": ours.__getitem__,
        "PyG": theirs.__getitem__,
        "reused": lambda query: ours.get(query, out=buffer),
    }
    check_agreement(runners, queries(0, row_count)[0])
    # Each has queries of its own, or it would find the rows that another left in the cache.
    own = {name: iter(queries(rounds, row_count)) for name in runners}
    times = race(
        {name: lambda _, name=name: runners[name](next(own[name])) for name in runners},
        [buffer] * (rounds + 1),
    )
    compare("Rows, reused buffer", times | {"Pinion": times["reused"]}, "PyG", faster=8)
    compare("Rows, fresh memory", times, "PyG", faster=3)
    del runners["reused"]
    compare(f"Rows, {SMALL} at a time", race(runners, queries(20 * rounds, SMALL)), "PyG", faster=4)


def measure_sparse_backward(key_count: int, rounds: int) -> None:
    """The peer gets rows that are already mapped, and also gives a coalesced gradient."""
    keys, values = random_ids(key_count), torch.zeros(key_count, WIDTH, requires_grad=True)
    table = pinion.HashTensor(keys, values, sparse_grad=True)

    def gradient(rows: Tensor) -> Tensor:
        return torch.autograd.grad(rows.sum(), values)[0].coalesce()

    runners: dict[str, Callable[[Tensor], Any]] = {
        "Pinion": lambda rows: gradient(table[keys[rows]]),
        "embedding": lambda rows: gradient(torch.embedding(values, rows, sparse=True)),
    }
    times = race(runners, [torch.randint(key_count, (1024,)) for _ in range(10 * rounds + 1)])
    compare("Sparse gradient", times, "embedding", within=2)


def measure_decimals(count: int, rounds: int) -> None:
    integers = pa.array(random_ids(count).numpy())
    table, decimals = pinion.HashMap(integers), integers.cast(pa.decimal128(38, 0))
    runners = {"Pinion": lambda _: table.find(decimals), "int64": table.find}
    check_agreement(runners, integers)
    compare("Decimal ids, find", race(runners, [integers] * (rounds + 1)), "int64", within=3)


def measure_strings(count: int, rounds: int) -> None:
    keys = pa.array([f"user-{number:x}" for number in random_ids(count).tolist()])
    query = keys.take(torch.randperm(count).numpy())

    def with_pandas(keys: Any) -> Any:
        return pd.Index(keys.to_pandas()).get_indexer(query.to_pandas())

    runners = {"Pinion": lambda keys: pinion.HashTensor(keys)[query], "pandas": with_pandas}
    check_agreement(runners, keys)
    compare("Strings, build and find", race(runners, [keys] * (rounds + 1)), "pandas", faster=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=2_000_000)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--strings", type=int, default=1_000_000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    if min(vars(args).values()) < 1:
        parser.error("sizes, threads and rounds must be at least 1")

    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    print(
        f"{args.rows:,} rows of {WIDTH} floats from {args.keys:,} keys, {args.strings:,} strings, "
        f"{args.threads} threads. Median wall time for each row or string."
    )
    show("", "Pinion", "Peer", "Ratio", "Target", "")
    measure_rows(args.keys, args.rows, args.rounds)
    measure_sparse_backward(args.keys, args.rounds)
    measure_decimals(args.strings, args.rounds)
    measure_strings(args.strings, max(args.rounds // 3, 1))


if __name__ == "__main__":
    main()
