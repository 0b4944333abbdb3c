"""Measures mapped files, quantised rows and the cache of hot rows. See docs/benchmarks.md."""

import argparse
import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sim_control
import torch
import torch_pinion as pinion
from embedding_workload import (
    WIDTH,
    ZIPF,
    Workload,
    draw_rows,
    median_times,
    random_ids,
    time_steps,
)
from fbgemm_peer import Fbgemm, start_fbgemm
from report import anonymous_bytes, at_most, compare, mib, race, show, verdict

BATCH = 65_536
SMALL = 10_000


def read_whole(path: Path) -> None:
    buffer = bytearray(1 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def measure_opening(folder: Path, count: int, rounds: int) -> None:
    keys, large, small = random_ids(count), folder / "large", folder / "small"
    pinion.save_file(pinion.HashMap(keys), large)
    pinion.save_file(pinion.HashMap(keys[:SMALL]), small)
    runners: dict[str, Callable[[Any], Any]] = {
        "Pinion": lambda _: pinion.load_file(large, verify=False),
        f"{SMALL:,} keys": lambda _: pinion.load_file(small, verify=False),
    }
    times = race(runners, [range(1)] * (10 * rounds + 1))
    compare("Open, unverified", times, f"{SMALL:,} keys", within=2)
    runners = {
        "Pinion": lambda _: pinion.load_file(large),
        "One read": lambda _: read_whole(large),
        "Rebuild": lambda _: pinion.HashMap(keys),
    }
    times = race(runners, [range(1)] * (rounds + 1))
    compare("Open, verified", times, "One read", within=2)
    compare("Open, verified", times, "Rebuild", faster=1)

    tables: dict[str, Any] = {"Pinion": pinion.load_file(large), "In RAM": pinion.HashMap(keys)}
    queries = [keys[torch.randint(count, (16 * BATCH,))] for _ in range(rounds + 1)]
    times = race({name: table.find for name, table in tables.items()}, queries)
    compare("Mapped, find", times, "In RAM", within=1.5)


def measure_rows(folder: Path, count: int, fbgemm: Fbgemm | None, rounds: int) -> None:
    keys, path = random_ids(count), folder / "rows"
    table: Any = pinion.HashTensor(keys, torch.randn(count, WIDTH)).clone()  # on huge pages
    pinion.save_file(table, path)
    rows = torch.randint(count, (16, BATCH))
    queries, out = keys[rows], torch.zeros(BATCH, WIDTH)

    def turn_of(each: Any) -> Callable[[], list[float]]:
        return lambda: time_steps(lambda query: each.get(query, out=out), queries)

    before = anonymous_bytes()
    mapped = pinion.load_file(path)
    turn_of(mapped)()
    size, added = path.stat().st_size, max(anonymous_bytes() - before, 0)
    at_most("Mapped, anonymous memory", mib(added), f"The file: {mib(size)}", added / size, 0.05)
    times = median_times({"Pinion": turn_of(mapped), "In RAM": turn_of(table)}, rounds)
    compare("Mapped, rows", times, "In RAM", within=1.5)

    for bits in (8, 4):
        quantized = table.quantize(bits)
        turns = {"Pinion": turn_of(quantized), "float32": turn_of(table)}
        if fbgemm:
            fbgemm.load_quantized(count, bits, rows)
            turns["FBGEMM"] = fbgemm.turn
        times = median_times(turns, rounds)
        compare(f"{bits}-bit rows", times, "float32", faster=1)
        compare(f"{bits}-bit rows", times, "FBGEMM", faster=1)


def measure_cache(count: int, batches: int) -> None:
    """The first half of the batches warms it up."""
    keys, cached = random_ids(count), max(count // 20, 1)
    cache = pinion.CachedHashTensor(
        pinion.HashTensor(keys, torch.zeros(count, WIDTH)), "pinion", cached
    )
    rows = draw_rows(Workload(count, BATCH, 2 * batches))[:, 0]
    for batch in rows[:batches]:
        cache[keys[batch]]
    before, uploaded = cache.stats(), sim_control.counts().bytes_to_device
    for batch in rows[batches:]:
        cache[keys[batch]]
    copied = sim_control.counts().bytes_to_device - uploaded
    hits, misses, missed_rows = (
        cache.stats()[name] - before[name] for name in ("hits", "misses", "rows_copied")
    )
    odds = torch.arange(1, count + 1, dtype=torch.float64).pow(-ZIPF)
    share, best = hits / (hits + misses), float(odds[:cached].sum() / odds.sum())
    figures = (
        f"{share:.1%}",
        f"Best fixed rows: {best:.1%}",
        f"{100 * (best - share):.1f} points less",
    )
    show("Cache hits", *figures, "<= 3", verdict(best - share <= 0.03))
    needed = max(missed_rows, 1) * WIDTH * 4
    figures = mib(copied), f"Missed rows: {mib(needed)}", f"{copied / needed:.3f}x"
    show("Cache uploads", *figures, "<= 1.1x", verdict(copied <= 1.1 * needed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fbgemm-python", help="a Python that has FBGEMM; without it, skipped")
    parser.add_argument("--folder", type=Path, help="for the files; by default a temporary one")
    parser.add_argument("--keys", type=int, default=10_000_000, help="of the map")
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--batches", type=int, default=200, help="that warm the cache up")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if min(args.keys, args.rows, args.batches, args.threads, args.rounds) < 1:
        parser.error("sizes, threads and rounds must be at least 1")

    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    print(
        f"A map of {args.keys:,} keys; {args.rows:,} rows of {WIDTH} floats, {BATCH:,} at a time; "
        f"{args.threads} threads. Median wall time."
    )
    show("", "Pinion", "Peer", "Ratio", "Target", "")
    python = args.fbgemm_python
    with (
        tempfile.TemporaryDirectory(dir=args.folder) as folder,
        start_fbgemm(python, args.threads) if python else contextlib.nullcontext() as fbgemm,
    ):
        measure_opening(Path(folder), args.keys, args.rounds)
        measure_rows(Path(folder), args.rows, fbgemm, args.rounds)
    pinion.register("sim")
    measure_cache(args.rows, args.batches)


if __name__ == "__main__":
    main()
