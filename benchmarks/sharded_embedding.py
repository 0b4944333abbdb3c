"""Measures a sharded embedding's step, traffic and memory. See docs/benchmarks.md."""

import argparse
import contextlib
import dataclasses
import functools
import sys
import tempfile
import time
from collections.abc import Iterator

import rank_peers
import torch
from embedding_workload import WIDTH, Workload, draw_rows, median_times
from peer_process import SPIN_SECONDS, Peer, call_all
from report import at_most, compare, mib, show, verdict
from torch import Tensor

Job = list[Peer]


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


def turn(peers: Job) -> list[float]:
    time.sleep(SPIN_SECONDS)
    return list(map(max, zip(*call_all(peers, "turn"), strict=True)))


def race(jobs: list[Job], workload: Workload, rows: Tensor, rounds: int) -> dict[str, float]:
    for peers in jobs:
        load(peers, workload, rows)
        turn(peers)
    return median_times({peers[0].name: functools.partial(turn, peers) for peers in jobs}, rounds)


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
    workload = Workload(args.keys, args.ids, batches=8)
    rows = draw_rows(dataclasses.replace(workload, tables=max(2, *args.ranks)))
    print(
        f"{args.keys:,} rows of {WIDTH} floats, with Adagrad; {args.ids:,} ids and one thread "
        "for each rank. Median wall time."
    )
    show("", "Pinion", "Peer", "Ratio", "Target", "")
    with job("Pinion", sys.executable, 1) as ours, job("Local", sys.executable, 1) as local:
        compare("One rank", race([ours, local], workload, rows, args.rounds), "Local", within=1.15)
        (whole,) = call_all(local, "held")

    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(job("Pinion", sys.executable, 2))]
        if args.fbgemm_python:
            jobs.append(stack.enter_context(job("TorchRec", args.fbgemm_python, 2)))
        for label, bag in {"Two ranks, single ids": 1, "Two ranks, bags of 16": 16}.items():
            compare(
                label,
                race(jobs, dataclasses.replace(workload, bag=bag), rows, args.rounds),
                "TorchRec",
                faster=2,
            )
        sent, remote = (
            sum(each) / 2 / len(rows) for each in zip(*call_all(jobs[0], "traffic"), strict=True)
        )
        needed = max(remote, 1) * (8 + 2 * WIDTH * 4)
        figures = mib(sent), f"{remote:,.0f} remote ids: {mib(needed)}", f"{sent / needed:.3f}x"
        show("Sent by a rank in a step", *figures, "<= 1.1x", verdict(sent <= 1.1 * needed))

    for ranks in args.ranks:
        with job("Pinion", sys.executable, ranks) as peers:
            load(peers, workload, rows)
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
