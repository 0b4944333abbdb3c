"""Measures the embeddings' training step and memory, in one run. See docs/benchmarks.md."""

import argparse
import contextlib
import itertools
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from embedding_eviction import measure_eviction
from embedding_memory import in_new_process, measure_growth, measure_stream
from embedding_trainers import STOCK, median_steps, pinion_trainer, stock_trainer
from embedding_workload import WIDTH, ZIPF, Turn, Workload, draw_gradient, draw_rows
from fbgemm_peer import Fbgemm, start_fbgemm
from report import compare, show
from torch import Tensor

SECTIONS = ["row-wise", "sgd", "adagrad", "uniform", "strings", "tables"]
SECTIONS += ["eviction", "memory", "growth"]
BAG = 16
TABLES = 26
NARROW = 16


@dataclass
class Case:
    section: str
    label: str
    workload: Workload
    faster: float  # than FBGEMM
    container: Callable[[Tensor], Any] = lambda ids: ids


def as_arrow(ids: Tensor) -> Any:
    return pa.array(ids.numpy()).cast(pa.string())


def as_list(ids: Tensor) -> Any:
    return as_arrow(ids).to_pylist()


def make_cases(base: Workload) -> list[Case]:
    base = replace(base, fused=True)
    row_wise, sgd = replace(base, optimizer="row-wise Adagrad"), replace(base, optimizer="SGD")
    tables = replace(base, tables=TABLES, keys=base.keys // TABLES, ids=base.ids // 32)
    narrow = replace(tables, optimizer="row-wise Adagrad", width=NARROW)
    small = replace(narrow, ids=max(narrow.ids // 8, 1))
    one_table = [
        ("row-wise", "Row-wise", row_wise, 1.7),
        ("row-wise", "Not fused", replace(row_wise, fused=False), 1.25),
        ("sgd", "SGD", sgd, 3),
        ("adagrad", "Adagrad", base, 4.5),
    ]
    return [
        *(
            Case(section, f"{name}, {ids}", replace(workload, bag=bag), faster)
            for section, name, workload, faster in one_table
            for ids, bag in (("single ids", 1), (f"bags of {BAG}", BAG))
        ),
        Case("uniform", "Uniform ids", replace(row_wise, skew=0), 1),
        Case("strings", "Strings, Arrow column", row_wise, 1, as_arrow),
        Case("strings", "Strings, Python list", row_wise, 1, as_list),
        Case("tables", f"{TABLES} tables, {tables.ids:,} ids each", tables, 1),
        Case("tables", f"{TABLES} narrow, {narrow.ids:,} ids each", narrow, 1.5),
        Case("tables", f"{TABLES} narrow, {small.ids:,} ids each", small, 1.5),
    ]


def check_update(case: Case, fbgemm: Fbgemm) -> None:
    """On tables that are small enough to send."""
    workload = replace(case.workload, keys=1000, ids=32 * BAG, batches=3)
    rows, gradient = draw_rows(workload), draw_gradient(workload)
    ours = pinion_trainer(workload, rows, gradient, container=case.container)
    fbgemm.load(workload, rows, gradient, ours.weights())
    ours.turn()
    fbgemm.turn()
    if not torch.stack(ours.weights()).allclose(torch.stack(fbgemm.weights()), atol=1e-4):
        raise SystemExit(f"{case.label}: FBGEMM and Pinion gave different weights")


def measure_step(case: Case, fbgemm: Fbgemm | None, rounds: int) -> dict[str, float]:
    workload = case.workload
    torch.manual_seed(0)  # the same batches, whichever sections run
    rows, gradient = draw_rows(workload), draw_gradient(workload)
    ours = pinion_trainer(workload, rows, gradient, container=case.container)
    turns: dict[str, Turn] = {"Pinion": ours.turn}
    if fbgemm:
        check_update(case, fbgemm)
        fbgemm.load(workload, rows, gradient)
        turns["FBGEMM"] = fbgemm.turn
    if case.section == "adagrad" or (not fbgemm and workload.optimizer != "row-wise Adagrad"):
        turns[STOCK] = stock_trainer(workload, rows, gradient).turn
    times = median_steps(turns, rounds)
    compare(case.label, times, "FBGEMM", faster=case.faster)
    if STOCK in times:
        compare(case.label, times, STOCK, faster=1)
    return times


def measure_steps(base: Workload, args: argparse.Namespace) -> None:
    cases = [case for case in make_cases(base) if case.section in args.only]
    python = args.fbgemm_python if cases else None
    with start_fbgemm(python, args.threads) if python else contextlib.nullcontext() as fbgemm:
        times = {case.label: measure_step(case, fbgemm, args.rounds) for case in cases}
    if args.chart:
        from chart import draw

        # FBGEMM's fastest optimizer on one table and on many, and its slowest.
        labels = f"Row-wise, bags of {BAG}", cases[-2].label, f"Adagrad, bags of {BAG}"
        panels = {label: times[label] for label in labels}
        title = f"A training step on {args.threads} CPU threads."
        draw(args.chart, f"{title} Shorter is faster.", panels, "ms")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fbgemm-python", help="a Python that has FBGEMM; without it, skipped")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--keys", type=int, default=4_000_000)
    parser.add_argument("--ids", type=int, default=65_536, help="of one step")
    parser.add_argument("--batches", type=int, default=24, help="the steps of one turn")
    parser.add_argument("--max-rows", type=int, default=500_000, help="of the memory section")
    parser.add_argument("--stream", type=int, default=100, help="its ids, in units of --max-rows")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--chart", type=Path, help="an SVG file to draw three of the rows in")
    args = parser.parse_args()
    if min(args.batches, args.stream, args.threads, args.rounds) < 1 or args.max_rows < 128:
        parser.error("batches, stream, threads and rounds must be at least 1, and max-rows 128")
    if args.ids < 1 or args.ids % 32:
        parser.error("ids must be a positive multiple of 32")
    if args.keys < args.ids * (2 * args.batches if "eviction" in args.only else 1):
        parser.error("keys must be at least ids, and for eviction 2 * batches * ids")
    if args.chart and not {"row-wise", "adagrad", "tables"} <= set(args.only):
        parser.error("the chart needs the sections row-wise, adagrad and tables")
    if args.fbgemm_python and not shutil.which(args.fbgemm_python):
        parser.error(f"there is no program {args.fbgemm_python}")
    return args


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    print(
        f"{args.keys:,} keys with {WIDTH} floats, {args.ids:,} Zipf({ZIPF}) ids a step, "
        f"{args.threads} threads. Median wall time of forward, backward and update."
        + ("" if args.fbgemm_python else " FBGEMM is skipped without --fbgemm-python.")
    )
    show("", "Pinion", "Peer", "Ratio", "Target", "")
    base = Workload(args.keys, args.ids, args.batches)
    measure_steps(base, args)
    if "eviction" in args.only:
        measure_eviction("Evicting a tenth, mean", base)
        measure_eviction(
            "The same, row-wise, fused", replace(base, optimizer="row-wise Adagrad", fused=True)
        )
    if "memory" in args.only:
        for min_count, strings in itertools.product((1, 2), (False, True)):
            in_new_process(measure_stream, args.max_rows, args.stream, strings, min_count)
    if "growth" in args.only:
        in_new_process(measure_growth, args.keys, args.ids)


if __name__ == "__main__":
    main()
