"""Measures a sharded embedding's step, traffic and memory. See docs/benchmarks.md."""

import argparse
import contextlib
import functools
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import rank_peers
import torch
from embedding_workload import WIDTH, Workload, draw_rows, median_times
from peer_process import SPIN_SECONDS, Peer, call_all
from report import at_most, compare, mib, show, verdict
from torch import Tensor

Job = list[Peer]
TABLES = 26
NARROW = 16


@contextlib.contextmanager
def job(name: str, python: str, ranks: int) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        peers = [
            stack.enter_context(Peer.start(name, python, rank_peers.__file__, 1))
            for _ in range(ranks)
        ]
        for rank, peer in enumerate(peers):
            peer.call("join", f"{folder}/store", rank, ranks)
        call_all(peers, "connect")
        yield peers


def load(peers: Job, workload: Workload, rows: Tensor) -> None:
    call_all(peers, "load", peers[0].name, vars(workload), rows)


def draw(workload: Workload, ranks: int) -> Tensor:
    """By rank, batch, table and position."""
    rows = draw_rows(replace(workload, batches=ranks * workload.batches))
    return rows.view(ranks, -1, *rows.shape[1:])


def turn(peers: Job) -> list[float]:
    time.sleep(SPIN_SECONDS)
    return list(map(max, zip(*call_all(peers, "turn"), strict=True)))


def race(jobs: list[Job], workloads: list[Workload], rounds: int) -> dict[str, float]:
    """The last workload is also that of any further jobs. TorchRec has its faster sharding."""
    rows = {each: draw(each, len(jobs[0])) for each in workloads}
    for peers, workload in zip(jobs, workloads + workloads[-1:] * len(jobs), strict=False):
        load(peers, workload, rows[workload])
        turn(peers)
    times = median_times({peers[0].name: functools.partial(turn, peers) for peers in jobs}, rounds)
    theirs = [time for name, time in times.items() if name.startswith("TorchRec")]
    return times | {"TorchRec": min(theirs)} if theirs else times


def beside_torchrec(jobs: list[Job], single: Workload, rounds: int) -> None:
    bags, tables = replace(single, bag=16), many_tables(single)
    adagrad: dict[str, Any] = {"optimizer": "Adagrad", "fused": False}
    cases = {
        "Single ids": single,
        "Bags of 16": bags,
        "Adagrad, single ids": replace(single, **adagrad),
        "Adagrad, bags of 16": replace(bags, **adagrad),
        **{f"{TABLES} tables, {each.ids:,} ids each": each for each in tables},
    }
    for label, workload in cases.items():
        compare(label, race(jobs, [workload], rounds), "TorchRec", faster=2)
        if workload in (single, bags):
            show_traffic(jobs[0], workload)


def many_tables(single: Workload) -> list[Workload]:
    tables = replace(single, tables=TABLES, keys=max(single.keys // TABLES, 1), width=NARROW)
    return [replace(tables, ids=max(single.ids // part, 1), batches=64) for part in (256, 32)]


def show_traffic(peers: Job, workload: Workload) -> None:
    sent, remote = (
        sum(each) / len(peers) / workload.batches
        for each in zip(*call_all(peers, "traffic"), strict=True)
    )
    rows = max(remote, 1) * (8 + 2 * workload.width * 4)
    figures = mib(sent), f"{remote:,.0f} remote ids: {mib(rows)}", f"{sent / rows:.3f}x"
    show("  sent by a rank in a step", *figures, "<= 1.1x", verdict(sent <= 1.1 * rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fbgemm-python", help="a Python that has TorchRec; without it, skipped")
    parser.add_argument("--keys", type=int, default=4_000_000)
    parser.add_argument("--ids", type=int, default=65_536, help="of each rank in a step")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3, 4], help="for the memory")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if min(args.keys, args.rounds, *args.ranks) < 1 or args.ids < 1 or args.ids % 16:
        parser.error("sizes must be at least 1, and ids a multiple of 16")

    torch.manual_seed(0)
    workload = Workload(args.keys, args.ids, batches=8, optimizer="row-wise Adagrad", fused=True)
    print(
        f"{args.keys:,} rows of {WIDTH} floats, with fused row-wise Adagrad; {args.ids:,} ids and "
        "one thread for each of two ranks. Median wall time."
    )
    show("", "Pinion", "Peer", "Ratio", "Target", "")
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(job("Pinion", sys.executable, 2))]
        with job("One table", sys.executable, 2) as other:
            for tables in many_tables(workload):
                one = replace(tables, tables=1, keys=args.keys, ids=TABLES * tables.ids)
                times = race([jobs[0], other], [tables, one], args.rounds)
                compare(f"{TABLES} tables, {tables.ids:,} ids each", times, "One table", within=1.5)
        for name in ("TorchRec by rows", "TorchRec by tables") if args.fbgemm_python else ():
            jobs.append(stack.enter_context(job(name, args.fbgemm_python, 2)))
        beside_torchrec(jobs, workload, args.rounds)

    workload = replace(workload, optimizer="Adagrad", fused=False)
    with job("Pinion", sys.executable, 1) as ours, job("Local", sys.executable, 1) as local:
        compare("One rank", race([ours, local], [workload], args.rounds), "Local", within=1.15)
        (whole,) = call_all(local, "held")
    for ranks in args.ranks:
        with job("Pinion", sys.executable, ranks) as peers:
            load(peers, workload, draw(workload, ranks))
            turn(peers)
            most = max(call_all(peers, "held"))
        at_most(
            f"The fullest of {ranks} ranks",
            mib(most),
            f"Local: {mib(whole)}",
            most / max(whole, 1),
            1.2 / ranks,
        )


if __name__ == "__main__":
    main()
