"""The output distribution of a sharded lookup: owners send rows, and later get the gradients."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import _C
from .._keys.bags import BagInput
from ._exchange import Peers, Route
from ._input_dist import DistributedIds


class Lookup:
    """A status exchange precedes each exchange of rows, so a rank that has failed sends no rows."""

    def __init__(
        self, peers: Peers, inputs: DistributedIds, call: int, weight: Tensor, sparse: bool
    ) -> None:
        self.peers, self.inputs, self.call = peers, inputs, call
        self._weight, self._sparse = weight, sparse
        self._status_exchange = "to come"  # then "begun", and then "passed"
        self._found: Tensor | None = None  # for each id that this rank received

    def run(
        self,
        serve: Callable[[_C.ShardCall], Tensor],
        shape: tuple[int, ...],
        bags: BagInput | None,
        may_miss: bool,
    ) -> Tensor:
        """`serve` takes the core's `ShardCall`, and returns the rows of the received ids."""
        inputs, weight = self.inputs, self._weight
        error, needs_found = None, bags is not None and bags.mean and may_miss

        def agree(rows: Tensor) -> None:
            self._found = rows.cpu() >= 0 if needs_found else None
            self._status_exchange = "begun"
            self.peers.exchange_status(self.call, None)
            self._status_exchange = "passed"

        try:
            count = math.prod(shape) if bags is None else _C.check_bags(bags, shape, weight)
            inbox = _Inbox(self.peers, weight, sum(inputs.route.sent), count, len(inputs.picks))
            served = serve(_C.ShardCall(inputs.occurrences, agree))
            outgoing = served.detach().to(self.peers.wire)
        except Exception as caught:
            if self._status_exchange == "begun":
                raise  # the status exchange raised this on every rank
            error = caught
        if self._status_exchange == "to come":
            self.peers.exchange_status(self.call, error)
        if inputs.device_type != "cpu":  # a device may have run out of memory in the meantime
            self.peers.exchange_status(self.call, error)
        elif error is not None:
            raise error

        picks = inputs.picks
        if self._found is not None:
            found = self.peers.send(self._found, inputs.route.back())
            picks = picks.where(found[picks], -1) if len(found) > 0 else picks
        received = inbox.receive(outgoing, inputs.route.back())
        learns = bags is not None and bags.weights is not None and bags.weights.requires_grad
        if not learns:
            return _Pool.apply(served, received, self, picks.view(shape), bags)  # type: ignore[no-any-return]
        rows = _Pool.apply(served, received, self, picks, None)
        return _C.pool_received(rows, torch.arange(len(picks), device="cpu").view(shape), bags)

    def return_gradient(self, of_received: Callable[[], Tensor]) -> Tensor:
        route, weight, error = self.inputs.route, self._weight, None
        try:
            count = sum(route.received)
            results = count if self._sparse else count + len(weight)
            inbox = _Inbox(self.peers, weight, count, results, count)
            outgoing = of_received().to(self.peers.wire)
        except Exception as caught:
            error = caught
        self.peers.exchange_status(~self.call, error)
        return inbox.receive(outgoing, route)


class _Inbox:
    """Memory for the rows that will arrive. On a device it also reserves what the next kernel needs
    (`results` rows and `picks` indices), as no status exchange could report a later failure."""

    def __init__(self, peers: Peers, weight: Tensor, count: int, results: int, picks: int) -> None:
        self._peers = peers
        self._rows = _C.empty_rows(weight, count)
        self._spare = []
        if not weight.is_cpu:
            self._spare = [
                weight.new_empty(results, weight.size(1)),
                weight.new_empty(4 * picks, dtype=torch.int64),
            ]

    def receive(self, outgoing: Tensor, route: Route) -> Tensor:
        rows, wire = self._rows, self._peers.wire
        landing = rows if rows.device == wire else torch.empty_like(rows, device=wire)
        self._peers.send_into(landing, outgoing, route)
        self._spare.clear()
        return rows if landing is rows else rows.copy_(landing)


class _Pool(torch.autograd.Function):
    """Pools the received rows, and gives their gradient to the rows that the owners served.

    The pooling has a graph of its own, so that the other ranks learn if its backward pass fails.
    """

    @staticmethod
    def forward(
        ctx: Any,
        served: Tensor,
        received: Tensor,
        lookup: Lookup,
        picks: Tensor,
        bags: BagInput | None,
    ) -> Tensor:
        with torch.set_grad_enabled(served.requires_grad):
            ctx.received = received.detach().requires_grad_(served.requires_grad)
            ctx.lookup, ctx.pooled = lookup, _C.pool_received(ctx.received, picks, bags)
        return ctx.pooled.detach()  # type: ignore[no-any-return]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        def of_received() -> Tensor:
            """Averages the gradient over the ranks, dividing whichever tensor has fewer rows."""
            ranks, is_smaller = ctx.lookup.peers.size, len(gradient) < len(ctx.received)
            own = gradient / ranks if is_smaller else gradient
            (summed,) = torch.autograd.grad(ctx.pooled, ctx.received, own, retain_graph=True)
            return cast(Tensor, summed if is_smaller else summed.div_(ranks))

        return ctx.lookup.return_gradient(of_received), None, None, None, None
