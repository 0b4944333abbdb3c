"""The training step, with Pinion's embeddings and with PyTorch's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch_pinion as pinion
from embedding_workload import (
    EPS,
    LEARNING_RATE,
    Turn,
    Workload,
    median_times,
    random_ids,
    take_turns,
    time_steps,
)
from torch import Tensor

STOCK = "EmbeddingBag"
Batch = Sequence[Any]  # each table's ids


class Trainer:
    """A step is forward, backward and update, on the gradient's device."""

    def __init__(
        self,
        tables: Sequence[Any],
        optimizer: torch.optim.Optimizer,
        batches: Sequence[Batch],
        gradient: Tensor,
        offsets: Tensor | None,
    ) -> None:
        self.tables, self.optimizer, self.batches = tables, optimizer, batches
        self.gradient = gradient
        self.bags = () if offsets is None else (offsets.to(gradient.device),)

    def step(self, batch: Batch) -> None:
        results = [table(ids, *self.bags) for table, ids in zip(self.tables, batch, strict=True)]
        (torch.cat(results, 1) if len(results) > 1 else results[0]).backward(self.gradient)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if not self.gradient.is_cpu:
            torch.accelerator.synchronize()

    def turn(self) -> list[float]:
        return time_steps(self.step, self.batches)

    def weights(self) -> list[Tensor]:
        return [table.weight.detach() for table in self.tables]


def pinion_trainer(
    workload: Workload,
    rows: Tensor,
    gradient: Tensor,
    keys: Tensor | None = None,
    container: Callable[[Tensor], Any] = lambda ids: ids,
    max_rows: int | None = None,
) -> Trainer:
    """Trains on raw ids. Every key is admitted beforehand, so that row i belongs to `keys[i]`."""
    device = gradient.device
    keys = random_ids(workload.keys) if keys is None else keys
    options: dict[str, Any] = {"sparse": True, "device": device, "max_rows": max_rows}
    tables: list[Any] = [
        pinion.nn.HashEmbedding(workload.width, **options)
        if workload.bag == 1
        else pinion.nn.HashEmbeddingBag(workload.width, mode="sum", **options)
        for _ in range(workload.tables)
    ]
    with torch.no_grad():
        for ids in keys.to(device).split(workload.ids):
            bags = () if workload.bag == 1 else (torch.arange(len(ids), device=device),)
            for table in tables:
                table(container(ids), *bags)

    weights = [table.weight for table in tables]
    optimizer: torch.optim.Optimizer
    if workload.optimizer == "SGD":
        optimizer = pinion.optim.SGD(weights, LEARNING_RATE)
    else:
        row_wise = workload.optimizer == "row-wise Adagrad"
        optimizer = pinion.optim.Adagrad(weights, LEARNING_RATE, eps=EPS, row_wise=row_wise)
    batches = [[container(ids) for ids in batch] for batch in keys[rows].to(device)]
    offsets = None if workload.bag == 1 else torch.arange(0, workload.ids, workload.bag)
    return Trainer(tables, optimizer, batches, gradient, offsets)


def stock_trainer(workload: Workload, rows: Tensor, gradient: Tensor) -> Trainer:
    """Trains on rows that are already mapped. PyTorch has no row-wise Adagrad."""
    torch.sparse.check_sparse_tensor_invariants.disable()  # the default, but Adagrad would warn
    tables = [
        torch.nn.EmbeddingBag.from_pretrained(  # drawing the weights would take seconds
            gradient.new_ones(workload.keys, workload.width), freeze=False, mode="sum", sparse=True
        )
        for _ in range(workload.tables)
    ]
    weights = [table.weight for table in tables]
    optimizer: torch.optim.Optimizer
    if workload.optimizer == "SGD":
        optimizer = torch.optim.SGD(weights, LEARNING_RATE)
    else:
        optimizer = torch.optim.Adagrad(weights, LEARNING_RATE, eps=EPS)
    batches = [list(batch) for batch in rows.to(gradient.device)]
    offsets = torch.arange(0, workload.ids, workload.bag)
    return Trainer(tables, optimizer, batches, gradient, offsets)


def median_steps(turns: Mapping[str, Turn], rounds: int) -> dict[str, float]:
    take_turns(turns, 1)  # warms up
    return median_times(turns, rounds)
