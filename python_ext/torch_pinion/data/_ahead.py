"""Runs an iterator on a thread, a bounded number of items ahead of its consumer."""

import atexit
import ctypes
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

from .. import _C

T = TypeVar("T")
Settings = Callable[[], AbstractContextManager[Any]]

# How long a `break` or the exit waits for a stuck source. The thread ends once the source returns.
PATIENCE_SECONDS = 5


class Ahead(Generic[T]):
    """Pausing ends the thread and keeps what it has loaded. The next `take` starts another."""

    def __init__(self, source: Iterator[T], depth: int) -> None:
        self._source = source
        self._changed = threading.Condition()  # guards all below
        self._ready: deque[T] = deque()
        self._free_slots = depth
        self._end: BaseException | None = None  # to raise after the last item
        self._paused = False
        self._thread: threading.Thread | None = None

    @property
    def ended(self) -> bool:
        return self._end is not None and not self._ready

    def take(self, settings: Settings) -> T:
        """The next item, or the source's exception. A new thread runs inside `settings()`."""
        with self._changed:
            while True:
                self._paused = False
                if self._thread is None and self._end is None:
                    self._start(settings)
                if self._ready:
                    return self._ready.popleft()
                if self._end is not None:
                    try:
                        raise self._end
                    finally:
                        self._end = StopIteration()  # its traceback would keep this frame alive
                self._changed.wait()

    def release_slot(self) -> None:
        """Call once per item, as late as possible: it wakes the thread, which takes the GIL."""
        with self._changed:
            self._free_slots += 1
            self._changed.notify_all()

    def pause(self, seconds: float | None) -> None:
        """Stops the thread, waiting up to `seconds` for the item that is being loaded."""
        if sys.is_finalizing():  # the thread can no longer run, and may hold the lock
            return
        with self._changed:
            self._paused = True
            self._changed.notify_all()
            thread = self._thread
            # The garbage collector may call this from any thread, including the loading one.
            if thread is None or thread is threading.current_thread() or not thread.is_alive():
                return
            if not self._changed.wait_for(lambda: self._thread is not thread, seconds):
                return
        thread.join()

    def fail(self, error: BaseException) -> None:
        """Drops what has been loaded, and ends with `error`."""
        with self._changed:
            self._ready.clear()
            self._end = error

    def _start(self, settings: Settings) -> None:
        thread = threading.Thread(
            target=self._produce, args=(settings,), name="pinion-prefetch", daemon=True
        )
        self._thread = thread
        atexit.register(self._stop_for_exit)  # runs before the hooks that end the source's workers
        thread.start()

    def _produce(self, settings: Settings) -> None:
        end: BaseException | None = None
        try:
            _C.allow_waits_on_this_thread()
            with settings():
                while self._claim_slot():
                    self._put(next(self._source))
        except StopIteration:
            end = StopIteration()  # without a traceback, which would hold this object
        except BaseException as error:
            end = error
        atexit.unregister(self._stop_for_exit)
        with self._changed:
            self._end, self._thread = self._end or end, None
            del end
            self._changed.notify_all()

    def _claim_slot(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._free_slots > 0 or self._paused)
            if not self._paused:
                self._free_slots -= 1
            return not self._paused

    def _put(self, item: T) -> None:
        with self._changed:
            self._ready.append(item)
            self._changed.notify_all()

    def _stop_for_exit(self) -> None:
        """Python aborts if it ends while a daemon thread is in an operator.

        A batch may take longer than the exit can wait, so the source is interrupted.
        """
        self.pause(0.1)
        if (thread := self._thread) is not None and thread.is_alive():
            interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc
            interrupt(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
            thread.join(PATIENCE_SECONDS)
