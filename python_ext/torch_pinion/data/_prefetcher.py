"""`Prefetcher`: loads and copies batches while the consumer computes."""

import contextlib
import operator
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch

from .. import _C, _compat
from ._ahead import PATIENCE_SECONDS, Ahead, Settings
from ._uploader import Uploader, copy_on_cpu

T = TypeVar("T")


class _Pass(Ahead[Any]):
    def __init__(
        self, loader: object, batches: Iterator[Any], load: Callable[[Any], Any], depth: int
    ) -> None:
        super().__init__(map(load, batches), depth)
        self.loader, self.batches = loader, batches


# The passes still in use. The set is global, as several prefetchers may share a loader.
_passes: weakref.WeakSet[_Pass] = weakref.WeakSet()
_passes_lock = threading.Lock()


class Prefetcher(Generic[T]):
    """Yields a loader's batches on `device`, in order and with their types.

    Args:
        loader: Any iterable. It is advanced on a background thread.
        device: Pinion's or `cuda`. With `cpu`, batches are copied on the CPU.
        depth: How many batches may be held ahead of the consumer.
        cores: The cores for the threads that copy. By default they may use any.

    Attributes:
        wait_seconds: How long the consumer has waited for batches in the latest pass.
    """

    def __init__(
        self,
        loader: Iterable[T],
        device: torch.device | str | int,
        depth: int = 2,
        *,
        cores: Iterable[int] | None = None,
    ) -> None:
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise TypeError(f"Prefetcher: the loader must be iterable, not {type(loader).__name__}")
        if operator.index(depth) < 1:
            raise ValueError(f"Prefetcher: depth must be at least 1, not {depth}")
        self.loader = loader
        self.device = torch.empty(0, device=device).device  # fills in a missing index
        self.wait_seconds = 0.0
        self._depth = depth
        chosen = [] if cores is None else _checked_cores(cores)
        self._uploader = None if self.device.type == "cpu" else Uploader(self.device, chosen)
        # What was loaded ahead from a loader that cannot start again is kept for the next pass.
        self._unfinished: _Pass | None = None

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[T]:
        self.wait_seconds = 0.0
        start = time.perf_counter()
        uploader, patience = self._uploader, PATIENCE_SECONDS
        ahead, settings = self._begin_pass(), self._settings()
        with uploader.placed() if uploader else contextlib.nullcontext():
            try:
                while True:
                    try:
                        item = ahead.take(settings)
                    except StopIteration:
                        return
                    try:
                        item = item.hand_over(self.device) if uploader else item
                    finally:
                        ahead.release_slot()
                    self.wait_seconds += time.perf_counter() - start
                    yield item
                    del item
                    start = time.perf_counter()
            except KeyboardInterrupt:
                patience = 0
                raise
            finally:
                ahead.pause(patience)
                if ahead is not self._unfinished:
                    ahead.fail(StopIteration())

    def _begin_pass(self) -> _Pass:
        ahead = self._unfinished
        if ahead is not None and ahead.loader is self.loader and not ahead.ended:
            return ahead
        with _passes_lock:
            earlier = [each for each in _passes if each.loader is self.loader]
        for ahead in earlier:  # a loader with persistent workers is about to reset its iterator
            ahead.pause(None)
        batches = iter(self.loader)  # here, so that a DataLoader forks from this thread
        for ahead in earlier:
            if ahead.batches is batches and not (ahead.ended or _cannot_restart(self.loader)):
                ahead.fail(RuntimeError("Prefetcher: a later pass has restarted the loader"))
        load = self._uploader.start if self._uploader else copy_on_cpu
        ahead = _Pass(self.loader, batches, load, self._depth)
        with _passes_lock:
            _passes.add(ahead)
        self._unfinished = ahead if _cannot_restart(self.loader) else None
        return ahead

    def _settings(self) -> Settings:
        """Captures this thread's stream and autograd modes, for the loading thread to apply."""
        device = self.device
        stream = torch.accelerator.current_stream(device) if self._uploader else None
        inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

        @contextlib.contextmanager
        def settings() -> Iterator[None]:
            if _computes_on_cpu(device):  # a second OpenMP pool would compete for the cores
                _compat.compute_alone_on_this_thread()
            with (
                stream or contextlib.nullcontext(),
                torch.inference_mode(inference),
                torch.set_grad_enabled(grad),
            ):
                yield

        return settings


def _cannot_restart(loader: object) -> bool:
    """True only for known one-shot iterators: many others rewind themselves in `__iter__`."""
    standard = type(loader).__module__ in ("builtins", "itertools")
    return (standard and isinstance(loader, Iterator)) or _compat.is_data_loader_iterator(loader)


def _computes_on_cpu(device: torch.device) -> bool:
    if device.type == _compat.device_type():
        return _C.cpu_addressable(device.index)
    return device.type == "cpu"


def _checked_cores(cores: Iterable[int]) -> list[int]:
    chosen, allowed = {operator.index(core) for core in cores}, os.sched_getaffinity(0)
    if not chosen or not chosen <= allowed:
        raise ValueError(
            f"Prefetcher: cores must be some of {sorted(allowed)}, which this process may use, "
            f"not {sorted(chosen)}"
        )
    return sorted(chosen)
