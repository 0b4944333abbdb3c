"""An epoch number in shared memory, so that a loader's running workers see it change."""

import mmap
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor


class Epoch:
    """Forked workers inherit an anonymous mmap. Spawned workers get a shared tensor, which is made
    only on demand because it keeps a file descriptor open."""

    def __init__(self, value: int = 0) -> None:
        self._inherited = memoryview(mmap.mmap(-1, 8)).cast("q")
        self._sent: Tensor | None = None
        self._is_received = False
        self.set(value)

    def get(self) -> int:
        return (
            int(self._sent) if self._is_received and self._sent is not None else self._inherited[0]
        )

    def set(self, value: int) -> None:
        self._inherited[0] = value
        if self._sent is not None:
            self._sent.fill_(value)


def _send(epoch: Epoch) -> tuple[Any, ...]:
    if epoch._sent is None:
        with torch.inference_mode(False):
            epoch._sent = torch.tensor(epoch.get(), device="cpu").share_memory_()
    return _receive, (epoch._sent,)


def _receive(sent: Tensor) -> Epoch:
    epoch = Epoch()
    epoch._sent, epoch._is_received = sent, True
    return epoch


ForkingPickler.register(Epoch, _send)
