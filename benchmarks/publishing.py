"""Measures publishing, refreshing, served lookups and LFU eviction. See docs/benchmarks.md."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch_pinion as pinion
from embedding_trainers import pinion_trainer
from embedding_workload import (
    WIDTH,
    Workload,
    draw_gradient,
    draw_rows,
    random_ids,
    take_turns,
    time_steps,
)
from report import at_most, compare, mib, race, show, verdict
from torch import Tensor

SAVE = "A whole save"
BAG = 16


def nanoseconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter_ns()
    action()
    return time.perf_counter_ns() - start


def measure_publishing(folder: Path, args: argparse.Namespace) -> None:
    """Each version changes a hundredth of the rows, drawn uniformly, by a training step."""
    keys, changed = random_ids(args.rows), max(args.rows // 100, 1)
    module = pinion.nn.HashEmbedding(WIDTH, sparse=True)
    with torch.no_grad():
        for ids in keys.split(1 << 20):
            module(ids)
    optimizer = pinion.optim.Adagrad(module.parameters(), 0.1, row_wise=True, fused=True)
    table = module.table()
    publisher = pinion.serving.Publisher(module, folder / "live")
    publisher.publish()
    reader = pinion.serving.Reader(folder / "live")

    def train() -> None:
        module(keys[torch.randperm(args.rows)[:changed]]).backward(torch.randn(changed, WIDTH))
        optimizer.step()

    times: dict[str, list[float]] = {"publish": [], "refresh": [], SAVE: []}
    for number in range(args.deltas):
        train()
        times["publish"].append(nanoseconds(publisher.publish))
        times["refresh"].append(nanoseconds(reader.refresh))
        if number % max(args.deltas // args.rounds, 1) == 0:
            times[SAVE].append(nanoseconds(lambda: pinion.save_file(table, folder / "whole")))
    medians = {name: statistics.median(each) for name, each in times.items()}
    for label, name in (("Publishing", "publish"), ("Refreshing", "refresh")):
        compare(label, {"Pinion": medians[name], SAVE: medians[SAVE]}, SAVE, within=0.05)
    sizes = [path.stat().st_size for path in (folder / "live").glob("*.delta.*")]
    if len(sizes) != args.deltas:
        raise SystemExit(f"the folder has {len(sizes)} deltas, as a new base was started")
    needed = changed * (8 + 4 * WIDTH)
    at_most(
        "A delta's file", mib(max(sizes)), f"Keys and rows: {mib(needed)}", max(sizes) / needed, 1.2
    )

    with pinion.serving.Publisher(module, folder / "fresh") as other:
        other.publish()
    served, fresh = reader[""], pinion.serving.Reader(folder / "fresh")[""]
    queries = [keys[torch.randint(args.rows, (args.ids,))] for _ in range(8 * args.rounds + 1)]
    for ids in keys.split(args.ids):  # which also brings back pages that the system has dropped
        if not (served(ids).equal(fresh(ids)) and served(ids).equal(module.eval()(ids))):
            raise SystemExit("the reader and the module gave different rows")
    bag = pinion.nn.HashEmbeddingBag(WIDTH).eval()
    bag.weight = module.weight
    with torch.no_grad():
        rows = race({"Pinion": served, "A fresh base": fresh, "The module": module}, queries)
        runners: dict[str, Callable[[Tensor], Any]] = {
            "Pinion": served.pool,
            "A fresh base": fresh.pool,
            "The module": bag,
        }
        bags = race(runners, [query.view(-1, BAG) for query in queries])
    for label, each in (("Rows", rows), ("Bags", bags)):
        compare(f"{label}, {args.deltas} deltas", each, "A fresh base", within=1.5)
        compare(f"{label}, {args.deltas} deltas", each, "The module", within=2)


def measure_eviction(args: argparse.Namespace) -> None:
    """The table holds a twentieth of the ids. Each turn gives 1% of the ranks new ids."""
    limit = max(args.rows // 20, 2 * args.ids)
    workload = Workload(20 * limit, args.ids, 8, optimizer="row-wise Adagrad", fused=True)
    keys, gradient = random_ids(workload.keys), draw_gradient(workload)
    turns = 10 * args.rounds
    stream = []
    for rows in draw_rows(replace(workload, batches=2 * turns * 8)).split(8):
        renamed = torch.randint(len(keys), (len(keys) // 100,))
        keys[renamed] = random_ids(len(renamed))
        stream.append(keys[rows])
    empty = torch.zeros(0, 1, 0, dtype=torch.int64)
    trainers = {
        name: pinion_trainer(workload, empty, gradient, keys[:0], max_rows=limit, eviction=eviction)
        for name, eviction in (("Pinion", "lfu"), ("lru", "lru"))
    }

    def turn_of(name: str) -> Callable[[], list[float]]:
        batches = iter(stream)
        return lambda: time_steps(trainers[name].step, map(list, next(batches)))

    def admitted() -> list[int]:
        return [each.tables[0].stats()["admitted"] for each in trainers.values()]

    steps = {name: turn_of(name) for name in trainers}
    take_turns(steps, turns)  # fills the tables
    before = admitted()
    means = {name: statistics.mean(each) for name, each in take_turns(steps, turns).items()}
    lfu, lru = (
        (now - then) / (turns * 8 * args.ids) for now, then in zip(admitted(), before, strict=True)
    )
    show(
        "lfu, ids without a row",
        f"{lfu:.2%}",
        f"lru: {lru:.2%}",
        f"{lfu / lru:.2f}x as many",
        "< 1x",
        verdict(lfu < lru),
    )
    compare("lfu, a step", means, "lru", within=1.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="for the files; by default a temporary one")
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--ids", type=int, default=65_536, help="of one lookup or step")
    parser.add_argument("--deltas", type=int, default=100)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if min(args.rows, args.ids, args.deltas, args.threads, args.rounds) < 1 or args.ids % BAG:
        parser.error(f"sizes must be at least 1, and ids a multiple of {BAG}")

    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    print(
        f"{args.rows:,} rows of {WIDTH} floats, {args.ids:,} ids at a time; {args.threads} threads."
    )
    show("", "Pinion", "Peer", "Ratio", "Target", "")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        measure_publishing(Path(folder), args)
    measure_eviction(args)


if __name__ == "__main__":
    main()
