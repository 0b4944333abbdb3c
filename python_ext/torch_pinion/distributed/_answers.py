"""The second half of a sharded lookup: the owners send rows, and later get their gradients."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import _C
from ..nn._ids import BagInput
from ._exchange import Peers, Route
from ._requests import Request


class Lookup:
    """The ranks vote before each exchange of rows, so one that has failed need send nothing."""

    def __init__(
        self, peers: Peers, request: Request, call: int, weight: Tensor, sparse: bool
    ) -> None:
        self.peers, self.request, self.call = peers, request, call
        self._weight, self._sparse = weight, sparse
        self._vote = "to come"  # then "begun", and then "passed"
        self._found: Tensor | None = None  # for each id that this rank was asked for

    def run(
        self,
        serve: Callable[[Any], Tensor],
        shape: tuple[int, ...],
        bags: BagInput | None,
        may_miss: bool,
    ) -> Tensor:
        """`serve` takes the core's request, and gives the rows of the ids that were asked for."""
        request, weight = self.request, self._weight
        error, needs_found = None, bags is not None and bags.mean and may_miss

        def agree(rows: Tensor) -> None:
            self._found = rows.cpu() >= 0 if needs_found else None
            self._vote = "begun"
            self.peers.confer(self.call, None)
            self._vote = "passed"

        try:
            count = math.prod(shape) if bags is None else _C.check_bags(bags, shape, weight)
            inbox = _Inbox(self.peers, weight, sum(request.route.sent), count, len(request.picks))
            served = serve((request.occurrences, agree))
            outgoing = served.detach().to(self.peers.wire)
        except Exception as caught:
            if self._vote == "begun":
                raise  # the vote's own, which every rank has
            error = caught
        if self._vote == "to come":
            self.peers.confer(self.call, error)
        if request.device_type != "cpu":  # a device may have filled up since
            self.peers.confer(self.call, error)
        elif error is not None:
            raise error

        picks = request.picks
        if self._found is not None:
            found = self.peers.send(self._found, request.route.back())
            picks = picks.where(found[picks], -1) if len(found) > 0 else picks
        answers = inbox.receive(outgoing, request.route.back())
        learns = bags is not None and bags.weights is not None and bags.weights.requires_grad
        if not learns:
            return _Pool.apply(served, answers, self, picks.view(shape), bags)  # type: ignore[no-any-return]
        rows = _Pool.apply(served, answers, self, picks, None)
        return _C.pool_answers(rows, torch.arange(len(picks), device="cpu").view(shape), bags)

    def return_gradient(self, of_answers: Callable[[], Tensor]) -> Tensor:
        route, weight, error = self.request.route, self._weight, None
        try:
            count = sum(route.received)
            results = count if self._sparse else count + len(weight)
            inbox = _Inbox(self.peers, weight, count, results, count)
            outgoing = of_answers().to(self.peers.wire)
        except Exception as caught:
            error = caught
        self.peers.confer(~self.call, error)
        return inbox.receive(outgoing, route)


class _Inbox:
    """Memory for the rows that will arrive. On a device it also holds back what the next kernel
    needs, for `results` rows from `picks` indices, as no vote follows."""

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
    """Pools the answers, and gives their gradient to the rows that the owners served.

    The pooling has a graph of its own, so that the other ranks learn if its backward pass fails.
    """

    @staticmethod
    def forward(
        ctx: Any,
        served: Tensor,
        answers: Tensor,
        lookup: Lookup,
        picks: Tensor,
        bags: BagInput | None,
    ) -> Tensor:
        with torch.set_grad_enabled(served.requires_grad):
            ctx.answers = answers.detach().requires_grad_(served.requires_grad)
            ctx.lookup, ctx.pooled = lookup, _C.pool_answers(ctx.answers, picks, bags)
        return ctx.pooled.detach()  # type: ignore[no-any-return]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        def of_answers() -> Tensor:
            """Averaged over the ranks, on the side that has fewer rows."""
            ranks, is_smaller = ctx.lookup.peers.size, len(gradient) < len(ctx.answers)
            own = gradient / ranks if is_smaller else gradient
            (summed,) = torch.autograd.grad(ctx.pooled, ctx.answers, own, retain_graph=True)
            return cast(Tensor, summed if is_smaller else summed.div_(ranks))

        return ctx.lookup.return_gradient(of_answers), None, None, None, None
