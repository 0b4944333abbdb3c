"""Measures an embedding's memory, each time in a new process."""

import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import pyarrow as pa
import torch
import torch_pinion as pinion
from embedding_workload import LEARNING_RATE, WIDTH, random_ids
from report import at_most, mib, peak_resident_bytes, resident_bytes, show, verdict

NARROW = 16  # so that the rows do not hide the rest
DIGITS = 19  # of every id in a stream
STEPS = 64  # for `max_rows` new ids: small batches keep a step's buffers out of the figures
BYTES_EACH = 64


def in_new_process(function: Callable[..., None], *arguments: Any) -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo"])  # optimizers import it, which takes seconds
    threads = (torch.get_num_threads(),)
    with ProcessPoolExecutor(1, context, torch.set_num_threads, threads) as pool:
        pool.submit(function, *arguments).result()


def _train(max_rows: int, size: int, strings: bool, min_count: int) -> Iterator[tuple[int, int]]:
    """After each step on `size` new ids, yields `stats()`'s bytes and the optimizer's."""
    table = pinion.nn.HashEmbedding(NARROW, sparse=True, min_count=min_count, max_rows=max_rows)
    optimizer = pinion.optim.Adagrad(table.parameters(), LEARNING_RATE)
    while True:
        ids = torch.randint(10 ** (DIGITS - 1), 2**63 - 1, (size,))
        ids = torch.cat([ids, ids[: size // 2].repeat(min_count - 1)])  # the others then wait
        rows = table(pa.array(ids.numpy()).cast(pa.string()) if strings else ids)
        rows.backward(torch.ones_like(rows))
        optimizer.step()
        optimizer.zero_grad()
        state = optimizer.state[table.weight].values()
        yield table.stats()["nbytes"], sum(each.nbytes for each in state if torch.is_tensor(each))


def measure_stream(max_rows: int, length: int, strings: bool, min_count: int) -> None:
    """The stream has `length` times `max_rows` distinct ids. Its first tenth is the baseline."""
    pa.set_memory_pool(pa.system_memory_pool())  # Arrow's own keeps freed memory
    size = max(max_rows // STEPS, 2)
    for _ in itertools.islice(_train(2 * size, size, strings, min_count), 16):
        pass  # loads what the first use loads
    before = resident_bytes()
    samples: dict[str, list[int]] = {"resident": [], "stats()": []}
    state = 0
    stream = _train(max_rows, size, strings, min_count)
    for reported, state in itertools.islice(stream, 0, length * STEPS, STEPS // 8):
        samples["resident"].append(resident_bytes() - before)
        samples["stats()"].append(reported + state)

    entries = max_rows if min_count == 1 else 2 * max_rows  # as many ids wait as have rows
    payload = max_rows * NARROW * 4 + state + (entries * DIGITS if strings else 0)
    label = ("Strings" if strings else "Integers") + (", waiting" if min_count > 1 else "")
    for source, sizes in samples.items():
        tenth = max(len(sizes) // 10, 1)
        early, late = max(1, *sizes[:tenth]), max(sizes[tenth:])
        at_most(f"{label}, later", mib(late), f"{source} earlier: {mib(early)}", late / early, 1.05)
        each = (max(sizes) - payload) / entries
        met = verdict(each <= BYTES_EACH)
        show(f"{label}, each", f"{each:.1f} B", f"by {source}", "", f"<= {BYTES_EACH} B", met)


def measure_growth(keys: int, size: int) -> None:
    """A copy made half way would not show in the last peak, so the worst moment has a row too."""
    pinion.nn.HashEmbedding(WIDTH, sparse=True)(random_ids(size))  # loads what the first use loads
    before = resident_bytes()
    table = pinion.nn.HashEmbedding(WIDTH, sparse=True)
    peaks = []
    for start in range(0, keys, size):
        table(random_ids(min(size, keys - start)))
        if len(table.weight) >= keys // 4:
            peaks.append((peak_resident_bytes() - before, table.weight.nbytes))
    worst = max(peaks, key=lambda pair: pair[0] / pair[1])
    for label, (peak, weight) in (("in the end", peaks[-1]), ("at worst", worst)):
        at_most(f"Growth's peak, {label}", mib(peak), f"weight: {mib(weight)}", peak / weight, 1.5)
