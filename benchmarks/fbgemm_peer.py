"""FBGEMM's table-batched embedding, in a child process, as it needs a PyTorch of its own."""

import contextlib
import io
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any

import torch
from embedding_workload import EPS, LEARNING_RATE, WIDTH, Workload, time_steps
from torch import Tensor

# Pinion asks for huge pages, and reuses its results' memory. These give FBGEMM the same.
TUNING = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_threshold={2**25}:glibc.malloc.trim_threshold={2**31}",
}
# Idle OpenMP threads spin, LLVM's for 0.2 s, on the cores that the other process is about to use.
SPIN_SECONDS = 0.25
OPTIMIZERS = {
    "SGD": "EXACT_SGD",
    "Adagrad": "EXACT_ADAGRAD",
    "row-wise Adagrad": "EXACT_ROWWISE_ADAGRAD",
}


def _send(pipe: Connection, message: Any) -> None:
    """PyTorch's file format is the one that different versions of it agree on."""
    torch.save(message, buffer := io.BytesIO())
    pipe.send_bytes(buffer.getbuffer())


def _receive(pipe: Connection) -> Any:
    return torch.load(io.BytesIO(pipe.recv_bytes()))


class Fbgemm:
    """The parent's side. Each method runs `_Child`'s of the same name."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def _call(self, *request: Any) -> Any:
        try:
            _send(self._pipe, request)
            return _receive(self._pipe)
        except (EOFError, ConnectionError):
            raise SystemExit("FBGEMM's process has ended. Does its Python have FBGEMM?") from None

    def load(
        self, workload: Workload, rows: Tensor, gradient: Tensor, weights: Sequence[Tensor] = ()
    ) -> None:
        self._call("load", vars(workload), rows, gradient, [each.clone() for each in weights])

    def turn(self) -> list[float]:
        time.sleep(SPIN_SECONDS)
        times = list(self._call("turn"))
        time.sleep(SPIN_SECONDS)
        return times

    def weights(self) -> list[Tensor]:
        return list(self._call("weights"))


@contextlib.contextmanager
def start_fbgemm(python: str, threads: int) -> Iterator[Fbgemm]:
    ours, theirs = Pipe()
    # -E, as PYTHONPATH may lead to this process's PyTorch.
    command = [python, "-E", __file__, str(theirs.fileno()), str(threads)]
    with theirs:
        child = subprocess.Popen(command, env=os.environ | TUNING, pass_fds=[theirs.fileno()])
    with child, ours:  # closing the pipe ends the child
        yield Fbgemm(ours)


class _Child:
    def load(
        self, fields: dict[str, Any], rows: Tensor, gradient: Tensor, weights: list[Tensor]
    ) -> None:
        """Single ids are bags of one, as the unpooled mode is several times slower on the CPU."""
        from fbgemm_gpu import (  # type: ignore[import-not-found]
            split_table_batched_embeddings_ops_training as tbe,
        )

        workload = Workload(**fields)
        table = workload.keys, WIDTH, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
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

    def _step(self, rows: Tensor) -> None:
        self.module(rows, self.offsets).backward(self.gradient)  # also updates the weights

    def turn(self) -> list[float]:
        return time_steps(self._step, self.batches)

    def weights(self) -> list[Tensor]:
        return list(self.module.split_embedding_weights())


def _serve(descriptor: int, threads: int) -> None:
    torch.set_num_threads(threads)
    pipe, child = Connection(descriptor), _Child()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, *arguments = _receive(pipe)
            _send(pipe, getattr(child, method)(*arguments))


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
