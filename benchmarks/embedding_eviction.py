"""Measures the step of an embedding that has reached `max_rows`."""

import math
import statistics

import torch
from embedding_trainers import Trainer, pinion_trainer
from embedding_workload import (
    Turn,
    Workload,
    draw_gradient,
    draw_rows,
    random_ids,
    take_turns,
    time_steps,
)
from report import compare


def measure_eviction(label: str, workload: Workload) -> None:
    """The mean over as many evictions as rows, so that it includes the index's rebuilds."""
    keys, rows, gradient = random_ids(workload.keys), draw_rows(workload), draw_gradient(workload)
    bounded = pinion_trainer(workload, rows, gradient, keys, max_rows=workload.keys)
    growing = pinion_trainer(workload, rows, gradient, keys)
    (table,) = bounded.tables
    with torch.no_grad():  # or the oldest rows would be next to each other
        for ids in keys[torch.randperm(len(keys))].split(workload.ids):
            table(ids)
    bounded.turn()  # makes the known ids recent, so that only the new ones miss

    new = workload.ids // 10
    places = torch.randperm(workload.ids)[:new]
    rounds = math.ceil(workload.keys / (new * workload.batches))
    arrivals = random_ids((rounds + 1) * workload.batches * new).view(rounds + 1, -1, new)

    def with_new_ids(trainer: Trainer) -> Turn:
        known = torch.stack([ids for (ids,) in trainer.batches])
        stream = (known.index_copy(1, places, ids).unsqueeze(1) for ids in arrivals)
        return lambda: time_steps(trainer.step, map(list, next(stream)))

    turns = {
        "Pinion": with_new_ids(bounded),
        "no max_rows": with_new_ids(growing),
        "no new ids": bounded.turn,
    }
    take_turns(turns, 1)  # warms up
    means = {name: statistics.mean(times) for name, times in take_turns(turns, rounds).items()}
    if (evicted := table.stats()["evicted"]) != arrivals.numel():
        raise SystemExit(f"{arrivals.numel():,} new ids evicted {evicted:,} rows")
    for peer in list(turns)[1:]:
        compare(label, means, peer, within=1.5)
