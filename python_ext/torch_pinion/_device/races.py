"""Finds races on pinned and device memory, whatever the timing."""

import contextlib
import os
import secrets
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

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
    with contextlib.closing(_C.RaceCheck()) as check, reporting(check.take):
        yield


@contextlib.contextmanager
def reporting(take: Callable[[bool], list[str]], is_end: bool = True) -> Iterator[None]:
    """Raises the races that `take` gives at the end of the block, as `RaceCheck.take` does."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, GeneratorExit):  # these must still stop the program
        for race in take(False):
            warnings.warn(race, RuntimeWarning, stacklevel=3)
        raise
    except BaseException as error:
        if races := take(False):
            raise RaceError("\n\n".join(races)) from error
        raise
    if races := take(is_end):
        raise RaceError("\n\n".join(races))


def new_log() -> str:
    """The path of a file for the races of child processes. The first race creates it."""
    return os.path.join(tempfile.gettempdir(), f"pinion-races-{secrets.token_hex(16)}")


def take_logged(log: str) -> list[str]:
    try:
        os.rename(log, taken := Path(f"{log}-taken"))
    except FileNotFoundError:
        return []
    races = taken.read_text(errors="replace").strip()
    taken.unlink()
    return [races]


@contextlib.contextmanager
def ignore_races() -> Iterator[None]:
    """No thread's access inside the `with` block races with another. Its waits still count."""
    _C.begin_ignoring_races()
    try:
        yield
    finally:
        _C.end_ignoring_races()
