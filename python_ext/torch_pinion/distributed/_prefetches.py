"""Lookups whose ids are sent in the background, before their call."""

import contextlib
from collections import deque
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from .. import _C
from ._channel import Channel
from ._exchange import Failure, Peers, Retry
from ._lookup import Inputs, Lookup, Serve

T = TypeVar("T")

MAX_PREFETCHED = 8


class Prefetches:
    """Those of one module or collection. Every rank has the same ones, but for their ids."""

    def __init__(self) -> None:
        self._started: deque[Future[Lookup]] = deque(maxlen=MAX_PREFETCHED)
        self._missed: Future[Lookup] | None = None  # was the oldest, but did not serve a call

    def __deepcopy__(self, memo: dict[int, Any]) -> "Prefetches":
        return Prefetches()

    def start(self, channel: Channel, call: int, inputs: Inputs) -> None:
        own = inputs if isinstance(inputs, Failure) else inputs.snapshot()
        stream: Any = contextlib.nullcontext()
        if not isinstance(own, Failure) and (wire := channel.wire(own.device)).type != "cpu":
            stream = torch.accelerator.current_stream(wire)  # on which the call will use the memory

        def send(peers: Peers) -> Lookup:
            with stream:
                return Lookup(channel, peers, call, own)

        self._started.append(channel.start(send))

    def answer(
        self, channel: Channel, call: int, inputs: Inputs, serve: Serve[T]
    ) -> tuple[Lookup, _C.Replies, T]:
        """Uses the oldest prefetch that has the call's ids on every rank, or else sends them.

        Nearly always that is the oldest of all. So the ranks serve it without asking one another,
        and one that has other ids says so with the rows.
        """
        started = self._started
        if started and started[0] is not self._missed and started[0].exception() is None:
            self._missed, lookup = started[0], started[0].result()
            try:
                own = inputs if _serves(started[0], inputs) else Failure(Retry())
                answer = lookup.answer(own, serve)
            except Retry:
                pass
            else:
                started.popleft()
                self._missed = None
                return lookup, *answer
        lookup = self._agree(channel, call, inputs) or Lookup(channel, channel.ids(), call, inputs)
        return lookup, *lookup.answer(inputs, serve)

    def _agree(self, channel: Channel, call: int, inputs: Inputs) -> Lookup | None:
        if not self._started:
            return None
        own = sum(_serves(each, inputs) << place for place, each in enumerate(self._started))
        notes = channel.rows("cpu").gather_numbers(call, (own, 0, 0))
        for place in range(len(self._started)):
            if all(note[0] >> place & 1 for note in notes):
                self._missed = None
                return [self._started.popleft() for _ in range(place + 1)][-1].result()
        return None


def _serves(started: Future[Lookup], inputs: Inputs) -> bool:
    if isinstance(inputs, Failure) or started.exception() is not None:
        return False
    return started.result().route.serves(inputs)
