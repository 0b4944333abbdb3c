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
        forward: Callable[[Batch], Tensor],
        optimizer: torch.optim.Optimizer,
        batches: Sequence[Batch],
        gradient: Tensor,
    ) -> None:
        self.tables, self.forward, self.optimizer = tables, forward, optimizer
        self.batches, self.gradient = batches, gradient

    def step(self, batch: Batch) -> None:
        self.forward(batch).backward(self.gradient)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if not self.gradient.is_cpu:
            torch.accelerator.synchronize()

    def turn(self) -> list[float]:
        return time_steps(self.step, self.batches)

    def weights(self) -> list[Tensor]:
        return [table.weight.detach() for table in self.tables]


def _in_turn(tables: Sequence[Any], *bags: Tensor) -> Callable[[Batch], Tensor]:
    def forward(batch: Batch) -> Tensor:
        results = [table(ids, *bags) for table, ids in zip(tables, batch, strict=True)]
        return torch.cat(results, 1) if len(results) > 1 else results[0]

    return forward


def _together(tables: Sequence[Any]) -> Callable[[Batch], Tensor]:
    names = [f"table_{number}" for number in range(len(tables))]
    collection = pinion.nn.HashEmbeddingBagCollection(dict(zip(names, tables, strict=True)))
    return lambda batch: collection(dict(zip(names, batch, strict=True))).values()


def pinion_trainer(
    workload: Workload,
    rows: Tensor,
    gradient: Tensor,
    keys: Tensor | None = None,
    container: Callable[[Tensor], Any] = lambda ids: ids,
    **limits: Any,
) -> Trainer:
    """Trains on raw ids. Every key is admitted beforehand, so that row i belongs to `keys[i]`.

    Several tables are a collection, which gets one id of each for an example.
    """
    device = gradient.device
    keys = random_ids(workload.keys) if keys is None else keys
    options: dict[str, Any] = {"sparse": True, "device": device, **limits}
    has_bags = workload.bag > 1 or workload.tables > 1
    tables: list[Any] = [
        pinion.nn.HashEmbeddingBag(workload.width, mode="sum", **options)
        if has_bags
        else pinion.nn.HashEmbedding(workload.width, **options)
        for _ in range(workload.tables)
    ]
    with torch.no_grad():
        for ids in keys.to(device).split(workload.ids):
            bags = (torch.arange(len(ids), device=device),) if has_bags else ()
            for table in tables:
                table(container(ids), *bags)

    weights = [table.weight for table in tables]
    optimizer: torch.optim.Optimizer
    if workload.optimizer == "SGD":
        optimizer = pinion.optim.SGD(weights, LEARNING_RATE, fused=workload.fused)
    else:
        row_wise = workload.optimizer == "row-wise Adagrad"
        optimizer = pinion.optim.Adagrad(
            weights, LEARNING_RATE, eps=EPS, row_wise=row_wise, fused=workload.fused
        )
    batches = [[container(ids) for ids in batch] for batch in keys[rows].to(device)]
    offsets = (torch.arange(0, workload.ids, workload.bag, device=device),) if has_bags else ()
    forward = _together(tables) if workload.tables > 1 else _in_turn(tables, *offsets)
    return Trainer(tables, forward, optimizer, batches, gradient)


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
    offsets = torch.arange(0, workload.ids, workload.bag, device=gradient.device)
    return Trainer(tables, _in_turn(tables, offsets), optimizer, batches, gradient)


def median_steps(turns: Mapping[str, Turn], rounds: int) -> dict[str, float]:
    take_turns(turns, 1)  # warms up
    return median_times(turns, rounds)
