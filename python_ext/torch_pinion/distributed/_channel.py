"""The process groups of sharded embeddings and tables. Sharing one with DDP or a checkpoint would
mix their messages, as those are sent from other threads."""

import concurrent.futures
import contextlib
import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist

from ._exchange import BACKGROUND, Peers

T = TypeVar("T")


class Channel:
    """The private process groups of all the shards that were given the same `group`.

    Ids use a separate group, as they may be sent in the background. Rows use one group per device
    type, as each type has its own autograd thread, which sends their gradients.
    """

    def __init__(self, parent: dist.ProcessGroup) -> None:
        pairs = (pair.split(":") for pair in dist.get_backend_config(parent).split(","))
        self._direct = {kind: name for kind, name in pairs if kind != "cpu" and name != "gloo"}
        self._ids = _new_peers(parent, "gloo")
        self.rank, self.size = self._ids.rank, self._ids.size
        self.numbers = itertools.count()  # for the modules and tables
        self._rows: dict[str, Peers] = {}
        self._worker = concurrent.futures.ThreadPoolExecutor(1, BACKGROUND)
        self._last: concurrent.futures.Future[Any] | None = None

    def ids(self) -> Peers:
        """The group for ids, for use on this thread. Waits for background exchanges first."""
        if self._last is not None:
            concurrent.futures.wait([self._last])
            self._last = None
        return self._ids

    def start(self, exchange: Callable[[Peers], T]) -> "concurrent.futures.Future[T]":
        self._last = future = self._worker.submit(exchange, self._ids)
        return future

    def wire(self, device: torch.device) -> torch.device:
        """From where the rows of shards on this device are sent."""
        return device if device.type in self._direct else torch.device("cpu")

    def rows(self, device_type: str) -> Peers:
        """The group for rows. Every rank must pass the same device type."""
        if device_type not in self._rows:
            direct = self._direct.get(device_type)
            backend = f"cpu:gloo,{device_type}:{direct}" if direct else "gloo"
            self._rows[device_type] = _new_peers(self._ids.group, backend)
        return self._rows[device_type]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Channel":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a shard cannot be pickled; use torch.distributed.checkpoint, or gather()")


_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, Channel] = weakref.WeakKeyDictionary()


def channel_of(group: dist.ProcessGroup | None) -> Channel:
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group() first")
    if dist.get_rank(group) < 0:
        raise ValueError("this process is not a member of the group")
    parent = group or cast(dist.ProcessGroup, dist.group.WORLD)
    if parent not in _channels:
        _channels[parent] = Channel(parent)
    return _channels[parent]


def _new_peers(like: dist.ProcessGroup, backend: str) -> Peers:
    from .._compat.distributed import private_group

    with _as_batch_threads():
        return Peers(private_group(like, backend))


@contextlib.contextmanager
def _as_batch_threads() -> Iterator[None]:
    """Threads that start meanwhile will not preempt another when they wake.

    Gloo's polling thread spins while a sender holds a connection's lock. If it has just taken that
    sender's core, both lose a time slice, which is longer than a small exchange takes.
    """
    is_changed = False
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            is_changed = True
    try:
        yield
    finally:
        if is_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
