"""Finds races on pinned and device memory, whatever the timing."""

import contextlib
import os
import warnings
from collections.abc import Iterator

import torch

from .. import _C

_C.set_folders(
    own=os.path.dirname(os.path.dirname(__file__)) + os.sep,
    torch=os.path.dirname(torch.__file__) + os.sep,
    standard=os.path.dirname(os.__file__) + os.sep,
)


class RaceError(RuntimeError):
    """Two uses of the same memory, at least one a write, that the program has not ordered."""

    __module__ = "torch_pinion"


@contextlib.contextmanager
def check_races() -> Iterator[None]:
    """Watches all threads inside a `with` block, and raises `RaceError` on leaving it.

    If the block raises too, `RaceError` replaces that exception, as the race may have caused it.
    """
    with contextlib.closing(_C.RaceCheck()) as check, reporting(check):
        yield


@contextlib.contextmanager
def reporting(check: _C.RaceCheck, is_end: bool = True) -> Iterator[None]:
    """Raises the races that a running check has found by the end of the block.

    With `is_end`, freed memory must be safe to reuse by then.
    """
    try:
        yield
    except Exception as error:
        if races := check.take(is_end=False):
            raise RaceError("\n\n".join(races)) from error
        raise
    except BaseException:  # Ctrl-C must still stop the program
        for race in check.take(is_end=False):
            warnings.warn(race, RuntimeWarning, stacklevel=3)
        raise
    if races := check.take(is_end):
        raise RaceError("\n\n".join(races))


@contextlib.contextmanager
def ignore_races() -> Iterator[None]:
    """No thread's access inside the `with` block races with another. Its waits still count."""
    _C.begin_ignoring_races()
    try:
        yield
    finally:
        _C.end_ignoring_races()
