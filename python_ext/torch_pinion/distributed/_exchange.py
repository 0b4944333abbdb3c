"""All-to-all exchanges, in which every rank learns of any rank's error."""

import contextlib
import datetime
import itertools
import logging
import pickle
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _C

T = TypeVar("T")
Note = tuple[int, int, int]

# It starts each message: whether the sender has failed, which call it makes, and a note.
_STATUS = struct.Struct("<?7xq3q")
assert _STATUS.size == _C.STATUS_BYTES
_NO_NOTE = 0, 0, 0
_TOGETHER, _GATHER, _SEND = -1, -2, -3  # calls

BACKGROUND = "pinion-ids"  # the name of the threads that prefetch
_POLLING_SECONDS = 0.0005  # waking a thread that has slept costs as much as a small exchange
PATIENCE = datetime.timedelta(seconds=60)  # after which a waiting rank logs the likely cause
_SAME_CALLS = (
    "Every rank must make its sharded embeddings and tables in the same order, make the same calls "
    "to them in the same order and mode, and backpropagate through each result. The usual causes "
    "are evaluating, clipping or calling state_dict() on one rank alone (use gather()), and ranks "
    "that have different numbers of batches (give the others empty ones)"
)


class Retry(Exception):
    """Takes precedence over all other ranks' errors, so that every rank can catch it."""


class Splits(NamedTuple):
    """How many consecutive bytes or rows go to each rank, and how many come from each."""

    sent: Sequence[int]
    received: Sequence[int]

    def back(self) -> "Splits":
        return Splits(self.received, self.sent)


class Failure:
    """An error that the next exchange is to raise on every rank."""

    def __init__(self, error: Exception) -> None:
        self._errors = [error]


def attempt(action: Callable[[], T]) -> T | Failure:
    try:
        return action()
    except Exception as error:
        return Failure(error)


def result_of(attempted: T | Failure) -> T:
    """A failure lets go of its error, or the traceback's frames would keep each other alive."""
    if isinstance(attempted, Failure):
        raise attempted._errors.pop()
    return attempted


class Peers:
    """A process group. Every rank must make the same calls in the same order."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.exchanges = 0
        # Gloo's thread must not be the last to let go of an exchange. It would need the GIL to free
        # the tensors, which aborts the process if Python is exiting by then.
        self._last: dist.Work | None = None

    def exchange(
        self,
        call: int,
        outbox: Tensor,
        inbox: Tensor,
        splits: Splits,
        error: Exception | None = None,
        notes: Sequence[Note] | None = None,
    ) -> list[Note]:
        """Sends each rank a message of bytes, which starts with room for a status and a note.

        Returns the others' notes. Raises if another rank has an error or makes another call. The
        caller raises its own `error`.
        """
        failed = error is not None
        own = [_STATUS.pack(failed, call, *note) for note in notes or [_NO_NOTE] * self.size]
        _write_statuses(outbox, splits.sent, own)
        self._all_to_all(outbox, inbox, splits)
        statuses = _read_statuses(inbox, splits.received)
        if any(status[0] for status in statuses):
            self._share_failure(error)
        elif any(status[1] != call for status in statuses):
            raise RuntimeError(f"the ranks have made different calls. {_SAME_CALLS}")
        return [status[2:] for status in statuses]

    def exchange_status(
        self, call: int, error: Exception | None = None, notes: Sequence[Note] | None = None
    ) -> list[Note]:
        """An exchange with nothing else. All have one size, so any two of them can meet."""
        sizes = [_STATUS.size] * self.size
        outbox, inbox = (torch.empty(sum(sizes), dtype=torch.uint8, device="cpu") for _ in "ab")
        return self.exchange(call, outbox, inbox, Splits(sizes, sizes), error, notes)

    def gather_numbers(self, call: int, note: Note) -> list[Note]:
        return self.exchange_status(call, None, [note] * self.size)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, every rank raises. The block must not communicate."""
        try:
            yield
        except Exception as error:
            self.exchange_status(_TOGETHER, error)
            raise
        else:
            self.exchange_status(_TOGETHER)

    def gather(self, value: Any) -> list[Any]:
        data = bytearray(pickle.dumps(value))
        sizes = [note[0] for note in self.gather_numbers(_GATHER, (len(data), 0, 0))]
        outbox = torch.frombuffer(data * self.size, dtype=torch.uint8)
        inbox = outbox.new_empty(sum(sizes))
        self._all_to_all(outbox, inbox, Splits([len(data)] * self.size, sizes))
        return [pickle.loads(part.numpy().tobytes()) for part in inbox.split(sizes)]

    def send(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """Sends each rank so many consecutive rows. Returns this rank's, on the CPU."""
        notes = self.exchange_status(_SEND, None, [(count, 0, 0) for count in counts])
        received, width = [note[0] for note in notes], rows.shape[1:].numel() * rows.itemsize
        result = rows.new_empty((sum(received), *rows.shape[1:]), device="cpu")
        splits = Splits([each * width for each in counts], [each * width for each in received])
        self._all_to_all(_bytes(rows.detach().cpu()), _bytes(result), splits)
        return result

    def resplit(self, rows: Tensor, wanted: int) -> Tensor:
        """Repartitions the concatenation of all ranks' rows, so that this rank gets `wanted`."""
        held, wishes, _ = zip(*self.gather_numbers(_SEND, (len(rows), wanted, 0)), strict=True)
        old, new = (list(itertools.pairwise([0, *itertools.accumulate(c)])) for c in (held, wishes))
        return self.send(rows, [_overlap(old[self.rank], span) for span in new])

    def _share_failure(self, error: Exception | None) -> None:
        kinds = (Retry, TypeError, ValueError, KeyError, torch.OutOfMemoryError)
        kind = next((each for each in kinds if isinstance(error, each)), RuntimeError)
        text = str(error.args[0] if isinstance(error, KeyError) and error.args else error)
        failures = self.gather(None if error is None else (kind, text))
        if any(failure and failure[0] is Retry for failure in failures):
            raise Retry
        if error is None:
            rank, (kind, message) = next(each for each in enumerate(failures) if each[1])
            raise kind(f"on rank {rank}: {message}")

    def _all_to_all(self, outbox: Tensor, inbox: Tensor, splits: Splits) -> None:
        self.exchanges += 1
        sizes = list(splits.received), list(splits.sent)
        try:
            work = dist.all_to_all_single(inbox, outbox, *sizes, self.group, outbox.is_cpu)
            if work is not None:
                _wait(work)
                self._last = work
        except RuntimeError as error:
            raise RuntimeError(
                f"this rank waited in vain for another, which has stopped or makes other calls. "
                f"{_SAME_CALLS}. The backend said: {error}"
            ) from error


def _wait(work: dist.Work) -> None:
    """A group's own timeout is half an hour by default."""
    if not threading.current_thread().name.startswith(BACKGROUND):
        _C.yield_until_done(work, _POLLING_SECONDS)
    try:
        work.wait(PATIENCE)
    except RuntimeError:
        if not work.is_completed():
            logging.getLogger("torch_pinion").warning(
                "Rank %d has waited %g s for another. %s",
                *(dist.get_rank(), PATIENCE.total_seconds(), _SAME_CALLS),
            )
        work.wait()


def _starts(sizes: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes)][:-1]


def _status_places(box: Tensor, sizes: Sequence[int]) -> Tensor:
    places = torch.tensor(_starts(sizes), device="cpu").view(-1, 1)
    return (places + torch.arange(_STATUS.size, device="cpu")).view(-1).to(box.device)


def _write_statuses(box: Tensor, sizes: Sequence[int], statuses: list[bytes]) -> None:
    if box.is_cpu:
        memory = box.numpy().data
        for start, status in zip(_starts(sizes), statuses, strict=True):
            memory[start : start + _STATUS.size] = status
    else:
        own = torch.frombuffer(bytearray().join(statuses), dtype=torch.uint8)
        box.index_copy_(0, _status_places(box, sizes), own.to(box.device))


def _read_statuses(box: Tensor, sizes: Sequence[int]) -> list[Any]:
    if not box.is_cpu:
        box, sizes = box[_status_places(box, sizes)].cpu(), [_STATUS.size] * len(sizes)
    memory = box.numpy().data
    return [_STATUS.unpack_from(memory, start) for start in _starts(sizes)]


def _overlap(span: tuple[int, int], other: tuple[int, int]) -> int:
    return max(0, min(span[1], other[1]) - max(span[0], other[0]))


def _bytes(tensor: Tensor) -> Tensor:
    """Backends take only some dtypes."""
    flat = tensor.resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
