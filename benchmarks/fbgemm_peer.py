"""FBGEMM's table-batched embedding, in a child process, as it needs a PyTorch of its own."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from embedding_workload import EPS, LEARNING_RATE, WIDTH, Workload, time_steps
from peer_process import Peer, serve
from torch import Tensor

OPTIMIZERS = {
    "SGD": "EXACT_SGD",
    "Adagrad": "EXACT_ADAGRAD",
    "row-wise Adagrad": "EXACT_ROWWISE_ADAGRAD",
}


class Fbgemm(Peer):
    """The parent's side. Each method runs `_Child`'s of the same name."""

    def load(
        self, workload: Workload, rows: Tensor, gradient: Tensor, weights: Sequence[Tensor] = ()
    ) -> None:
        self.call("load", vars(workload), rows, gradient, [each.clone() for each in weights])

    def load_quantized(self, count: int, bits: int, rows: Tensor) -> None:
        self.call("load_quantized", count, bits, rows)

    def weights(self) -> list[Tensor]:
        return list(self.call("weights"))


def start_fbgemm(python: str, threads: int) -> AbstractContextManager[Fbgemm]:
    return Fbgemm.start("FBGEMM", python, __file__, threads)


class _Child:
    gradient: Tensor | None

    def load(
        self, fields: dict[str, Any], rows: Tensor, gradient: Tensor, weights: list[Tensor]
    ) -> None:
        """Single ids are bags of one, as the unpooled mode is several times slower on the CPU."""
        from fbgemm_gpu import (  # type: ignore[import-not-found]
            split_table_batched_embeddings_ops_training as tbe,
        )

        workload = Workload(**fields)
        table = workload.keys, workload.width, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
        self.module: Any = None  # frees the last one first
        self.module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [table] * workload.tables,
            optimizer=tbe.OptimType[OPTIMIZERS[workload.optimizer]],
            learning_rate=LEARNING_RATE,
            eps=EPS,
            stochastic_rounding=False,
            pooling_mode=tbe.PoolingMode.SUM,
            bounds_check_mode=tbe.BoundsCheckMode.NONE,
        )
        for ours, given in zip(self.weights(), weights, strict=False):
            ours.copy_(given)
        self.batches, self.gradient = rows.flatten(1), gradient  # int32 rows are no faster
        self.offsets = torch.arange(0, workload.tables * workload.ids + 1, workload.bag)

    def load_quantized(self, count: int, bits: int, rows: Tensor) -> None:
        """For lookups, with each row as a bag of one."""
        from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe

        table = "rows", count, WIDTH, tbe.SparseType[f"INT{bits}"], tbe.EmbeddingLocation.HOST
        self.module = None
        self.module = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
            [table],
            device="cpu",
            output_dtype=tbe.SparseType.FP32,
            bounds_check_mode=tbe.BoundsCheckMode.NONE,
        )
        self.module.fill_random_weights()
        self.batches, self.gradient = rows.int(), None
        self.offsets = torch.arange(rows.size(1) + 1, dtype=torch.int32)

    def _step(self, rows: Tensor) -> None:
        result = self.module(rows, self.offsets)
        if self.gradient is not None:
            result.backward(self.gradient)  # also updates the weights

    def turn(self) -> list[float]:
        return time_steps(self._step, self.batches)

    def weights(self) -> list[Tensor]:
        return list(self.module.split_embedding_weights())


if __name__ == "__main__":
    serve(_Child())
