"""`torch.cuda`'s streams and events, as classes that programs can derive from."""

from typing import Any

import torch

from .. import _C
from .._device import module
from .capture import capture_on
from .names import NAME, refuse, translate

_PRIORITIES = 0, -3  # the lowest and the highest

_priorities: dict[tuple[int, int], int] = {}  # by device and stream
_by_handle: dict[int, "Stream"] = {}


class Event(torch.Event):
    # elapsed_time() takes no subclass, so a plain event is recorded beside this one.
    _timer: torch.Event
    _is_timed: bool

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> "Event":
        if interprocess or external:
            refuse("torch.cuda.Event with interprocess or external")
        made = super().__new__(cls, torch.device(NAME), blocking=blocking)
        made._timer = torch.Event(torch.device(NAME), enable_timing=enable_timing)
        made._is_timed = enable_timing
        return made

    def record(self, stream: torch.Stream | None = None) -> None:
        if self._is_timed:
            self._timer.record(stream)
        super().record(stream)

    def elapsed_time(self, end_event: Any) -> float:
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.event_id and end_event.event_id):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (self.query() and end_event.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return self._timer.elapsed_time(end_event._timer)

    @property
    def device(self) -> Any:  # type: ignore[override]
        return super().device if self.event_id else None

    @property
    def cuda_event(self) -> int:
        return self.event_id

    def ipc_handle(self) -> bytes:
        refuse("torch.cuda.Event.ipc_handle")

    @classmethod
    def from_ipc_handle(cls, device: Any, handle: Any) -> "Event":
        refuse("torch.cuda.Event.from_ipc_handle")

    def __repr__(self) -> str:
        return f"<torch.cuda.Event {f'{self.event_id:#x}' if self.event_id else 'uninitialized'}>"


class Stream(torch.Stream):
    priority: int

    def __new__(cls, device: Any = None, priority: int = 0, **known: int) -> "Stream":
        if known:
            made = super().__new__(cls, **known)
        else:
            made = super().__new__(cls, module._resolve(translate(device)))
            _priorities[made.device_index, made.stream_id] = sorted((*_PRIORITIES, priority))[1]
        made.priority = _priorities.get((made.device_index, made.stream_id), 0)
        return made

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return _PRIORITIES

    @property
    def cuda_stream(self) -> int:
        """It tells streams apart, but no CUDA library can use it."""
        handle = self.stream_id and (getattr(self, "native_handle", 0) or self.stream_id)
        _by_handle[handle] = self
        return handle

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"


def _same(stream: torch.Stream, cls: type[Stream] = Stream) -> Any:
    names = "stream_id", "device_index", "device_type"
    return Stream.__new__(cls, **{name: getattr(stream, name) for name in names})


class ExternalStream(Stream):
    def __new__(cls, stream_ptr: int, device: Any = None) -> Any:
        if stream_ptr and stream_ptr not in _by_handle:
            refuse("torch.cuda.ExternalStream with a stream that PyTorch has not made")
        return _same(_by_handle[stream_ptr] if stream_ptr else module.default_stream(device), cls)


def _record_event(stream: torch.Stream, event: torch.Event | None = None) -> torch.Event:
    """PyTorch's own takes no subclass of `torch.Event`."""
    if event is None:
        event = Event() if stream.device.type == NAME else torch.Event(stream.device)
    event.record(stream)
    return event


NAMES = {
    "Event": Event,
    "Stream": Stream,
    "ExternalStream": ExternalStream,
    "get_stream_from_external": lambda data_ptr, device=None: ExternalStream(data_ptr, device),
    "current_stream": lambda device=None: _same(module.current_stream(device)),
    "default_stream": lambda device=None: _same(module.default_stream(device)),
}


def install() -> None:
    _C.set_type_attribute(torch.Stream, "record_event", _record_event)
    _C.set_type_attribute(torch.Stream, "is_capturing", lambda self: bool(capture_on(self)))
