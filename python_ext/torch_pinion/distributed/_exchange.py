"""All-to-all exchanges of rows and keys, in which every rank learns of any rank's error."""

import contextlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from .._keys.key_types import Encoded


class Route(NamedTuple):
    """How many consecutive rows go to each rank, and how many come from each."""

    sent: list[int]
    received: list[int]

    def back(self) -> "Route":
        return Route(self.received, self.sent)


def checked_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """The group, or the default one, provided that this process is in it."""
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group() first")
    if dist.get_rank(group) < 0:
        raise ValueError("this process is not a member of the group")
    return group or cast(dist.ProcessGroup, dist.group.WORLD)


class Peers:
    """A process group. Every rank must make the same calls in the same order."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = checked_group(group)
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        pairs = dist.get_backend_config(group).split(",")
        self._backends = dict(pair.split(":") for pair in pairs)
        # The device from which the group sends tensors. It selects the backend, on which all ranks
        # must agree, so it never depends on the tensor that one rank happens to send.
        self.wire = torch.device("cpu")
        if "cpu" not in self._backends:
            self.wire = torch.device("cuda", torch.cuda.current_device())

    def agree_on_wire(self, device: torch.device) -> None:
        """Sends from `device`, if every rank has one of that type and a backend for it."""
        direct = self._backends.get(device.type) not in (None, "gloo")
        if set(self.gather(device.type)) == {device.type} and direct:
            self.wire = device

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, every rank raises. The block must not communicate."""
        try:
            yield
        except Exception as error:
            self.share_failure(error)
        else:
            self.share_failure(None)

    def share_failure(self, error: Exception | None) -> None:
        """Raises on every rank if any has an error."""
        kinds = (TypeError, ValueError, KeyError, torch.OutOfMemoryError)
        kind = next((each for each in kinds if isinstance(error, each)), RuntimeError)
        failures = self.gather(None if error is None else (kind, str(error)))
        if error is not None:
            raise error
        for rank, failure in enumerate(failures):
            if failure is not None:
                raise failure[0](f"on rank {rank}: {failure[1]}")

    def exchange_status(
        self, call: int, error: Exception | None, notes: Sequence[bytes] = ()
    ) -> list[bytes]:
        """A small all-to-all. Raises on every rank if any has an error or a different `call`.

        `notes` has a message for each rank, all of one length. Returns those sent to this rank.
        """
        head = struct.pack("<?q", error is not None, call)
        own = bytearray().join(head + note for note in notes or [b""] * self.size)
        sent, received = torch.frombuffer(own, dtype=torch.uint8), bytearray(len(own))
        dist.all_to_all_single(
            torch.frombuffer(received, dtype=torch.uint8), sent, group=self.group
        )
        step = len(own) // self.size
        parts = [bytes(received[start : start + step]) for start in range(0, len(own), step)]
        if any(part[0] for part in parts):
            self.share_failure(error)
        if not all(part.startswith(head) for part in parts):
            raise RuntimeError(
                "the ranks have made different calls to sharded embeddings. Each must make the "
                "same ones in the same order and mode, and backpropagate through each result"
            )
        return [part[len(head) :] for part in parts]

    def exchange_counts(self, numbers: Sequence[Sequence[int]]) -> list[list[int]]:
        """Each sequence has a number per rank. Returns, for each, the numbers sent to this rank."""
        table = torch.tensor(numbers, dtype=torch.int64, device=self.wire).t()
        return self.send(table, Route([1] * self.size, [1] * self.size)).t().tolist()

    def send(self, rows: Tensor, route: Route) -> Tensor:
        result = rows.new_empty((sum(route.received), *rows.shape[1:]), device=self.wire)
        self.send_into(result, rows, route)
        return result.to(rows.device)

    def send_into(self, result: Tensor, rows: Tensor, route: Route) -> None:
        """`result` must be contiguous, and on the device `self.wire`."""
        width = rows.shape[1:].numel() * rows.itemsize
        dist.all_to_all_single(  # as bytes, since backends take only some dtypes
            _bytes(result),
            _bytes(rows.detach().to(self.wire)),
            [count * width for count in route.received],
            [count * width for count in route.sent],
            self.group,
        )

    def send_keys(self, keys: Encoded, route: Route) -> Encoded:
        if keys.text is None:
            return Encoded(self.send(keys.items, route))
        lengths = lengths_of(keys.items)
        received = self.send(lengths, route)
        sizes = [int(part.sum()) for part in lengths.split(route.sent)]
        text_route = Route(sizes, [int(part.sum()) for part in received.split(route.received)])
        return Encoded(received.cumsum(0), self.send(keys.text[: sum(sizes)], text_route))

    def resplit(self, rows: Tensor, wanted: int) -> Tensor:
        """Repartitions the concatenation of all ranks' rows, so that this rank gets `wanted`."""
        counts = self.exchange_counts([[len(rows)] * self.size, [wanted] * self.size])
        old, new = (list(itertools.pairwise([0, *itertools.accumulate(c)])) for c in counts)
        route = Route(
            [_overlap(old[self.rank], span) for span in new],
            [_overlap(new[self.rank], span) for span in old],
        )
        return self.send(rows, route)


class Send(torch.autograd.Function):
    """`Peers.send`, whose gradients return the way that the rows came."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, peers: Peers, route: Route) -> Tensor:
        ctx.peers, ctx.route = peers, route
        return peers.send(rows, route)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return Send.apply(gradients[0], ctx.peers, ctx.route.back()), None, None


def lengths_of(ends: Tensor) -> Tensor:
    return ends.diff(prepend=ends.new_zeros(1))


def _overlap(span: tuple[int, int], other: tuple[int, int]) -> int:
    return max(0, min(span[1], other[1]) - max(span[0], other[0]))


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
