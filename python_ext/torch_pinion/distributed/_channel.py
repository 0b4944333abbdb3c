"""The process groups of sharded embeddings. Sharing one with DDP or a checkpoint would mix their
messages, as those are sent from other threads."""

import concurrent.futures
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from ._exchange import Peers, checked_group

T = TypeVar("T")


class Channel:
    """The private process groups of all the embeddings that were given the same `group`.

    Ids use a separate group, as they may be sent in the background. Rows use one group per device
    type, as each type has its own autograd thread, which sends their gradients.
    """

    def __init__(self, parent: dist.ProcessGroup) -> None:
        self._has_nccl = "cuda:nccl" in dist.get_backend_config(parent)
        self._ids = _new_peers(parent, "gloo")
        self.rank, self.size = self._ids.rank, self._ids.size
        self.modules = 0
        self._rows: dict[str, Peers] = {}
        self._worker = concurrent.futures.ThreadPoolExecutor(1, "pinion-ids")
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

    def rows(self, device_type: str) -> Peers:
        """The group for rows. Every rank must pass the same device type."""
        if device_type not in self._rows:
            is_direct = device_type == "cuda" and self._has_nccl
            peers = _new_peers(self._ids.group, "cpu:gloo,cuda:nccl" if is_direct else "gloo")
            if is_direct:
                peers.wire = torch.device("cuda", torch.cuda.current_device())
            self._rows[device_type] = peers
        return self._rows[device_type]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Channel":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sharded embedding cannot be pickled; use torch.distributed.checkpoint")


_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, Channel] = weakref.WeakKeyDictionary()


def channel_of(group: dist.ProcessGroup | None) -> Channel:
    parent = checked_group(group)
    if parent not in _channels:
        _channels[parent] = Channel(parent)
    return _channels[parent]


def _new_peers(like: dist.ProcessGroup, backend: str) -> Peers:
    from .._compat.distributed import private_group

    return Peers(private_group(like, backend))
