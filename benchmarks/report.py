"""Times contenders side by side, and prints their ratios against targets."""

import ctypes
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, TypeVar

import torch

T = TypeVar("T", bound=Sized)
Times = list[float]


def rounds_of(runners: Mapping[str, Callable[[T], Any]], inputs: Sequence[T]) -> dict[str, Times]:
    """Nanoseconds for each element, but for the first input, which warms up.

    Runners take turns, so that noise hits all alike.
    """
    times: dict[str, Times] = {name: [] for name in runners}
    for data, (name, run) in itertools.product(inputs, runners.items()):
        start = time.perf_counter_ns()
        result = run(data)
        times[name].append((time.perf_counter_ns() - start) / len(data))
        del result  # outside the timing
    return {name: series[1:] for name, series in times.items()}


def race(runners: Mapping[str, Callable[[T], Any]], inputs: Sequence[T]) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in rounds_of(runners, inputs).items()}


def check_agreement(runners: Mapping[str, Callable[[T], Any]], data: T) -> None:
    expected = runners["Pinion"](data).clone()
    for name, run in runners.items():
        if not torch.equal(torch.as_tensor(run(data)), expected):
            raise SystemExit(f"{name} and Pinion gave different results")


def show(label: str, ours: str, peer: str, ratio: str, target: str, verdict: str) -> None:
    print(f"{label:<26}{ours:>10}  {peer:<28}{ratio:<18}{target:<9}{verdict}", flush=True)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def _time(nanoseconds: float) -> str:
    for unit, size in (("ms", 1e6), ("us", 1e3), ("ns", 1)):
        if nanoseconds >= size:
            return f"{nanoseconds / size:.2f} {unit}"
    return f"{1000 * nanoseconds:.1f} ps"


def compare(
    label: str, times: dict[str, float], peer: str, *, faster: float = 0, within: float = 0
) -> None:
    """Prints one row: the target is to be `faster` times as fast, or `within` times the time."""
    ours = times["Pinion"]
    target = f">= {faster:g}x" if faster else f"<= {within:g}x"
    if peer not in times:
        show(label, _time(ours), f"{peer}: not installed", "", target, "skipped")
        return
    ratio = times[peer] / ours if faster else ours / times[peer]
    show(
        label,
        _time(ours),
        f"{peer}: {_time(times[peer])}",
        f"{ratio:.2f}x {'as fast' if faster else 'the time'}",
        target,
        verdict(ratio >= faster if faster else ratio <= within),
    )


def at_most(label: str, ours: str, peer: str, share: float, limit: float) -> None:
    """Prints one row whose figure is a share of the peer's."""
    show(label, ours, peer, f"{share:.1%}", f"<= {limit:.0%}", verdict(share <= limit))


def mib(size: float) -> str:
    return f"{size / 2**20:.1f} MiB"


def private_bytes() -> int:
    """The memory that this process has written and shares with no other."""
    with open("/proc/self/smaps_rollup") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if "Private_Dirty" in line)


def settled_bytes() -> int:
    """The same, without what the C library has kept of freed memory."""
    ctypes.CDLL(None).malloc_trim(0)
    return private_bytes()


def _status_bytes(field: str) -> int:
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def resident_bytes() -> int:
    """Shared memory too, but not what the C library has kept of freed memory."""
    ctypes.CDLL(None).malloc_trim(0)
    return _status_bytes("VmRSS")


def peak_resident_bytes() -> int:
    return _status_bytes("VmHWM")


def anonymous_bytes() -> int:
    """The resident memory that no file backs."""
    ctypes.CDLL(None).malloc_trim(0)
    return _status_bytes("RssAnon")
