"""Measures the `opencl` driver beside bare OpenCL, in one run. See docs/benchmarks.md."""

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch_pinion as pinion
from report import compare, race, show, verdict

LAUNCHES = 2000


class Bare:
    """Calls opencl_peers.cpp. Every argument and result is a pointer or a size."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)

    def __call__(self, name: str, *arguments: int) -> int:
        function = self._library[name]
        function.restype = ctypes.c_size_t
        return int(function(*map(ctypes.c_size_t, arguments)))

    def buffer_of(self, tensor: torch.Tensor) -> int:
        return self("buffer_of", queue(), tensor.data_ptr(), tensor.nbytes)


def queue() -> int:
    return int(torch.accelerator.current_stream().native_handle)  # type: ignore[attr-defined]


def finished(work: Callable[[Any], object]) -> Callable[[Any], None]:
    def run(data: Any) -> None:
        work(data)
        torch.accelerator.synchronize()

    return run


def launches(bare: Bare, rounds: int) -> None:
    left, right = torch.ones(2, 8, device="pinion")
    left + right  # builds the kernel
    bare("note_next_launch")
    result = left + right
    bare("repeat_launch", queue(), 1)
    if result.tolist() != [2] * 8:
        raise SystemExit("the bare launch does not add")

    def add() -> None:
        for _ in range(LAUNCHES):
            left + right

    def microseconds(work: Callable[[], object], held: bool) -> float:
        gate = bare("hold", queue())
        if not held:
            bare("release", gate)
        start = time.perf_counter()
        work()
        queued = time.perf_counter()
        if held:
            bare("release", gate)
        torch.accelerator.synchronize()
        return ((queued if held else time.perf_counter()) - start) * 1e6 / LAUNCHES

    for label, held in (("Add, queued", True), ("Add, queued and run", False)):
        turns = [add, lambda: bare("repeat_launch", queue(), LAUNCHES)]
        times = [[microseconds(work, held) for work in turns] for _ in range(rounds)]
        ours, peer = map(statistics.median, zip(*times, strict=True))
        added = ours - peer
        figures = f"{ours:.2f} us", f"Bare launch: {peer:.2f} us", f"{added:.2f} us more"
        show(label, *figures, "<= 5 us", verdict(added <= 5))


def copies(bare: Bare, size: int, rounds: int) -> None:
    host = torch.ones(size, dtype=torch.uint8, pin_memory=True)
    first, second = host.to("pinion"), host.to("pinion")
    mapped, one, other = bare("pinned", queue(), size), bare.buffer_of(host), bare.buffer_of(host)
    ctypes.memset(mapped, 1, size)

    def measure(label: str, to: torch.Tensor, source: torch.Tensor, name: str, *ends: int) -> None:
        runners = {
            "Pinion": finished(lambda _: to.copy_(source, non_blocking=True)),
            "Bare OpenCL": finished(lambda _: bare(name, queue(), *ends, size)),
        }
        compare(label, race(runners, [range(1)] * (rounds + 1)), "Bare OpenCL", faster=0.9)

    measure("Upload", first, host, "upload", one, mapped)
    measure("Download", host, first, "download", mapped, one)
    measure("Copy on the device", second, first, "copy", other, one)


def lookups(bare: Bare, count: int, rounds: int) -> None:
    keys = torch.randint(-(2**63), 2**63 - 1, (count,))
    table = pinion.HashMap(keys.to("pinion"))
    lines = (table.nbytes - keys.nbytes) // 64
    memory = bare.buffer_of(torch.ones(lines, 8, dtype=torch.int64))
    size = 1 << 20
    rows = [torch.randint(count, (size,)) for _ in range(rounds + 1)]
    queries = [keys[chosen].to("pinion") for chosen in rows]
    buffers = {id(query): bare.buffer_of(query.cpu()) for query in queries}
    out = bare.buffer_of(rows[0])
    if not torch.equal(table.find(queries[0]).cpu(), rows[0]):
        raise SystemExit("the lookup gave wrong rows")

    def read(query: torch.Tensor) -> None:
        bare("random_reads", queue(), memory, lines, buffers[id(query)], size, out)

    runners = {"Pinion": finished(table.find), "Bare reads": finished(read)}
    compare("Lookup", race(runners, queries), "Bare reads", within=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="libpinion_bench_opencl_peers.so")
    parser.add_argument("--keys", type=int, default=10_000_000)
    parser.add_argument("--copy-mib", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    if min(args.keys, args.copy_mib, args.rounds) < 1:
        parser.error("keys, copy-mib and rounds must be at least 1")
    if not args.peers.exists():
        print(f"Skipped the opencl driver: {args.peers} was not built.")
        return

    bare = Bare(args.peers)
    pinion.register("opencl")
    torch.manual_seed(0)
    print(f"The opencl driver, on {torch.get_device_module().get_device_name()}. Median wall time.")
    show("", "Pinion", "Peer", "Ratio", "Target", "")
    launches(bare, args.rounds)
    copies(bare, args.copy_mib << 20, args.rounds)
    lookups(bare, args.keys, args.rounds)


if __name__ == "__main__":
    main()
