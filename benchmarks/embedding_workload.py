"""The batches that every embedding trains on. FBGEMM's process imports this, and has no Pinion."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

import torch
from torch import Tensor

WIDTH = 64
ZIPF = 1.05
LEARNING_RATE = 0.05
EPS = 1e-8

T = TypeVar("T")
Optimizer = Literal["SGD", "Adagrad", "row-wise Adagrad"]
Turn = Callable[[], list[float]]
"""Trains on each batch once, and returns each step's nanoseconds."""


@dataclass(frozen=True)
class Workload:
    keys: int  # of each table
    ids: int  # of each table, in one step
    batches: int
    tables: int = 1
    bag: int = 1
    optimizer: Optimizer = "Adagrad"
    skew: float = ZIPF  # 0 is uniform
    width: int = WIDTH
    fused: bool = False  # Pinion's optimizer. FBGEMM's always is


def draw_rows(workload: Workload) -> Tensor:
    """Rows by batch, table and position. The popular ones are scattered over the table."""
    shares = torch.arange(1, workload.keys + 1, dtype=torch.float64).pow(-workload.skew).cumsum(0)
    draws = torch.rand(workload.batches, workload.tables, workload.ids, dtype=torch.float64)
    return torch.randperm(workload.keys)[torch.searchsorted(shares, draws * shares[-1])]


def draw_gradient(workload: Workload) -> Tensor:
    """For the tables' results side by side, which is how FBGEMM returns them."""
    return torch.randn(workload.ids // workload.bag, workload.tables * workload.width)


def random_ids(count: int) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (count,))


def time_steps(step: Callable[[T], None], batches: Iterable[T]) -> list[float]:
    times: list[float] = []
    for batch in batches:
        start = time.perf_counter_ns()
        step(batch)
        times.append(time.perf_counter_ns() - start)
    return times


def take_turns(turns: Mapping[str, Turn], rounds: int) -> dict[str, list[float]]:
    """A turn is many steps, so that each contender meets the caches as its own steps leave them."""
    times: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(rounds):
        for name, turn in turns.items():
            times[name] += turn()
    return times


def median_times(turns: Mapping[str, Turn], rounds: int) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in take_turns(turns, rounds).items()}
