"""Refuses to send a device tensor to another process, without leaving the receiver waiting.

A queue pickles on a background thread, where an exception only drops the message. So the error is
sent in place of the tensor, and raised in the receiver.
"""

import multiprocessing.context
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from torch import Tensor, nn

from .. import _compat


class _Refusal:
    """Defers the error so a DataLoader forwards it. Raising sooner kills its pinning thread."""

    def __init__(self, message: str) -> None:
        self.message = message

    def pin_memory(self) -> NoReturn:
        raise RuntimeError(self.message)


def _receive(message: str) -> _Refusal:
    if _compat.in_pinning_thread():
        return _Refusal(message)
    raise RuntimeError(message)


def _guarded(reduce: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    def reduce_any(tensor: Tensor) -> Any:
        if tensor.device.type != _compat.device_type():
            return reduce(tensor)
        message = (
            f"a tensor on {tensor.device} cannot be sent to another process. Send it on the CPU: "
            "let DataLoader workers return CPU tensors, and call .to(device) in the main process"
        )
        if multiprocessing.context.get_spawning_popen() is not None:  # a new process's arguments
            raise RuntimeError(message)
        return _receive, (message,)

    return reduce_any


def install() -> None:
    for cls in (Tensor, nn.Parameter):
        ForkingPickler.register(cls, _guarded(_compat.process_reducer(cls)))
