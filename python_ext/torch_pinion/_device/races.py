"""Finds races on pinned and device memory, whatever the timing."""

import contextlib
import os
import warnings
from collections.abc import Iterator

import torch

from .. import _C

# A race is reported at the innermost stack frame that is outside these paths.
_LIBRARIES = [
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
]
_LIBRARIES.append(contextlib.__file__)


class RaceError(RuntimeError):
    """Two uses of the same memory, at least one a write, that the program has not ordered."""

    __module__ = "torch_pinion"


@contextlib.contextmanager
def check_races() -> Iterator[None]:
    """Watches all threads inside a `with` block, and raises `RaceError` on leaving it.

    If the block raises too, `RaceError` replaces that exception, as the race may have caused it.
    """
    finish = _C.RaceCheck(_LIBRARIES).finish
    try:
        yield
    except Exception as error:
        if races := finish():
            raise RaceError("\n\n".join(races)) from error
        raise
    except BaseException:  # Ctrl-C must still stop the program
        for race in finish():
            warnings.warn(race, RuntimeWarning, stacklevel=3)
        raise
    if races := finish():
        raise RaceError("\n\n".join(races))
