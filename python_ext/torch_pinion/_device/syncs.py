"""Finds the calls that would make the host wait on CUDA, though they do not say so."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from .. import _C

_MODES = ("default", "warn", "error")

_lock = threading.Lock()  # held to change the next two
_checks = 0
_mode = 0

_watchers: list[Callable[[str], None]] = []

_warned: dict[str, Any] = {}  # by file, as `warnings` keeps it for each module


class SyncError(RuntimeError):
    """A call that would make the host wait for the device."""

    __module__ = "torch_pinion"


def _on_wait(line: str, stack: str, cause: str) -> None:
    for watcher in _watchers:
        watcher(cause)
    if not (_checks or _mode):
        return
    # It has PyTorch's own words, which tests that are written for a GPU look for.
    message = f"called a synchronizing CUDA operation: {cause} makes the host wait"
    if _checks > 0 or _MODES[_mode] == "error":
        raise SyncError(f"{line}: {message}{stack}")
    file, _, number = line.rpartition(":")
    innermost = stack.rpartition("\n")[2].strip()
    message += "" if innermost.startswith(line) else f" ({innermost})"
    place = (file, int(number)) if file else (line, 0)
    warnings.warn_explicit(message, UserWarning, *place, registry=_warned.setdefault(file, {}))


def _change(more_checks: int = 0, mode: int | None = None) -> None:
    global _checks, _mode
    with _lock:
        checks, mode = _checks + more_checks, _mode if mode is None else mode
        _C.listen_for_waits(_on_wait if checks or mode or _watchers else None)
        _checks, _mode = checks, mode


@contextlib.contextmanager
def check_syncs() -> Iterator[None]:
    """Inside a `with` block, each hidden wait of any thread raises `SyncError` instead of running.

    Explicit calls of `synchronize()` are allowed.
    """
    _change(more_checks=1)
    try:
        yield
    finally:
        _change(more_checks=-1)


@contextlib.contextmanager
def watching(watcher: Callable[[str], None]) -> Iterator[None]:
    """Inside a `with` block, `watcher` gets the cause of each hidden wait, and may raise."""
    _watchers.append(watcher)
    _change()
    try:
        yield
    finally:
        _watchers.remove(watcher)
        _change()


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """From now on, a hidden wait is allowed ("default" or 0), warns (1), or is an "error" (2)."""
    if debug_mode not in (*_MODES, 0, 1, 2):
        raise RuntimeError(
            f"invalid value of debug_mode, expected one of {_MODES} or 0 to 2, not {debug_mode!r}"
        )
    _change(mode=_MODES.index(debug_mode) if isinstance(debug_mode, str) else int(debug_mode))


def get_sync_debug_mode() -> int:
    return _mode
