"""Keeps other threads from moving rows during the step of an optimizer that Pinion cannot wrap."""

import sys
import threading
import traceback
import weakref
from types import FrameType
from typing import Any

from .. import _C


class GuardedArguments(dict[str, Any]):
    """A step's keyword arguments, which carry its read guards from one step hook to the other."""

    def __init__(
        self, kwargs: dict[str, Any], guards: list[_C.ReadGuard], frame: FrameType
    ) -> None:
        super().__init__(kwargs)
        self._guards, self._thread, self._frame = guards, threading.get_ident(), id(frame)
        _steps[id(self)] = self

    def release(self) -> None:
        for guard in self._guards:
            guard.release()

    def is_running(self) -> bool:
        top = sys._current_frames().get(self._thread)
        return top is not None and any(
            id(each) == self._frame for each, _ in traceback.walk_stack(top)
        )


_steps: weakref.WeakValueDictionary[int, GuardedArguments] = weakref.WeakValueDictionary()


def release_failed_steps() -> None:
    """No hook runs after a step that raises, and a traceback may keep its arguments for ever."""
    for reference in _steps.valuerefs():
        if (step := reference()) is not None and not step.is_running():
            step.release()
