"""The four exchanges of a sharded lookup: sizes, ids, rows and gradients.

ops/shards makes and reads the messages.
"""

import zlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import _C
from ._channel import Channel
from ._exchange import Failure, Peers, Splits, result_of

T = TypeVar("T")
Inputs = _C.ShardInputs | Failure
Serve = Callable[[_C.Replies, Callable[[], None]], T]
"""Packs this rank's replies, and then calls the function that exchanges them."""

_CPU = torch.device("cpu")


def check_initializers(of_ranks: list[Any]) -> None:
    if any(each != of_ranks[0] for each in of_ranks):
        raise RuntimeError(
            "the shards of an embedding would draw new rows from different distributions. Call the "
            "same initializer on every rank. Once the table has rows, the Xavier functions differ "
            "between ranks, as they go by the shard's size: use uniform_ or normal_"
        )


class Lookup:
    """The constructor sends the ids. `call` tells which modules or table they are for."""

    def __init__(self, channel: Channel, peers: Peers, call: int, inputs: Inputs) -> None:
        self._channel = channel
        try:
            inputs = result_of(inputs)
            self.route = route = _C.Route(inputs, peers.rank, peers.size)
        except Exception as error:
            peers.exchange_status(call, error)
            raise
        device, sent, asked = inputs.device, route.request_bytes, route.reply_bytes
        kind = zlib.crc32(device.type.encode())
        notes = [(ids, rows, kind) for ids, rows in zip(sent, asked, strict=True)]
        notes = peers.exchange_status(call ^ inputs.layout, None, notes)
        self._request_bytes, served, kinds = zip(*notes, strict=True)
        self._splits, self._call = Splits(served, asked), peers.exchanges
        is_alike = len(set(kinds)) == 1
        self._device_type = device.type if is_alike else "mixed"

        self._requests = _C.empty_bytes(sum(self._request_bytes), _CPU)
        ids = route.requests, self._requests, Splits(sent, self._request_bytes)
        try:  # a rank without this memory could not take part in the later exchanges, even to fail
            wire = channel.wire(device) if is_alike else _CPU
            self._served, self._asked = (_C.empty_bytes(sum(each), wire) for each in self._splits)
        except Exception as error:
            peers.exchange(call, *ids, error)
            raise
        peers.exchange(call, *ids)

    def read_requests(self, inputs: _C.ShardInputs) -> _C.Replies:
        requests = self._requests, self._request_bytes
        return _C.Replies(self.route, inputs, *requests, self._served, self._asked)

    def answer(self, inputs: Inputs, serve: Serve[T]) -> tuple[_C.Replies, T]:
        """Exchanges the rows. It may be called again after it has raised."""
        peers, has_sent = self._channel.rows(self._device_type), False
        call = self._call ^ getattr(inputs, "modes", 0)

        def exchange(error: Exception | None = None) -> None:
            nonlocal has_sent
            has_sent = True
            notes = [(getattr(inputs, "initializers", 0), 0, 0)] * peers.size
            notes = peers.exchange(call, self._served, self._asked, self._splits, error, notes)
            if error is None:
                check_initializers(notes)

        try:
            replies = self.read_requests(result_of(inputs))
            return replies, serve(replies, exchange)
        except Exception as error:
            if not has_sent:
                exchange(error)
            raise

    def pool(
        self, replies: _C.Replies, served: Tensor, weights: list[Tensor], divisor: int
    ) -> Tensor:
        """The result, whose gradient goes back to `served` on all ranks, divided by `divisor`."""
        return cast(Tensor, _Pool.apply(served, (self, replies, divisor), *weights))

    def return_gradient(
        self, replies: _C.Replies, gradient: Tensor, divisor: int
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the gradients of the served rows, and of the weights."""
        peers = self._channel.rows(self._device_type)
        gradients = ~self._call, self._asked, self._served, self._splits.back()
        try:
            of_weights = replies.pack_gradient(gradient, divisor)
        except Exception as error:
            peers.exchange(*gradients, error)
            raise
        peers.exchange(*gradients)
        return replies.served_gradient(), of_weights


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, served: Tensor, call: tuple[Lookup, _C.Replies, int], *_: Tensor
    ) -> Tensor:
        ctx.call, ctx.shape = call, served.shape
        return call[1].pool()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        lookup, replies, divisor = ctx.call
        if not ctx.needs_input_grad[0]:  # only this rank's weights learn
            return None, None, *replies.pack_gradient(gradient, divisor)
        of_served, of_weights = lookup.return_gradient(replies, gradient, divisor)
        return of_served.view(ctx.shape), None, *of_weights
