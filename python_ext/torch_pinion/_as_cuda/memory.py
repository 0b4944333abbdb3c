"""`torch.cuda.memory`: snapshots, history and limits, from Pinion's pools."""

import functools
import sys
from typing import Any

import torch

from .. import _C
from .._device import module
from .names import refuse

_fractions: dict[int, float] = {}


@functools.cache
def total_memory(index: int) -> int:
    """What the device had before any fraction was set."""
    return module.mem_get_info(index)[1]


def _mem_get_info(device: Any = None) -> tuple[int, int]:
    total = total_memory(module._index(device))
    return max(total - module.memory_reserved(device), 0), total


def _set_fraction(fraction: float, device: Any = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError("Invalid type for fraction argument, must be `float`")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    index = module._index(device)
    if not total_memory(index):
        refuse("set_per_process_memory_fraction on a device of unknown size")
    # CUDA takes a limit below what is in use, and only refuses to reserve more.
    module.empty_cache()
    limit = max(int(total_memory(index) * fraction), module.memory_reserved(index))
    _C.set_memory_limit(index, limit)
    _fractions[index] = fraction


def _record_history(
    enabled: str | bool | None = "all",
    context: str | bool | None = "all",
    stacks: Any = "all",
    max_entries: int = sys.maxsize,
    device: Any = None,
    clear_history: bool = False,
    **others: Any,
) -> None:
    if isinstance(enabled, bool):  # the older form, whose third argument is the number of events
        context = others.pop("record_context", context)
        max_entries = others.pop("trace_alloc_max_entries", 1 if stacks == "all" else stacks)
    elif enabled not in (None, "state", "all"):
        raise RuntimeError("expected state to be 'state', 'all', or None")
    for name in ("skip_actions", "record_pinned_host_memory"):
        if others.get(name):
            refuse(f"torch.cuda.memory._record_memory_history with {name}")
    events = 0 if enabled == "state" else max_entries
    _C.record_memory_history(bool(enabled), bool(context), events, clear_history)


def _frames(entry: _C.MemoryEntry) -> list[dict[str, Any]]:
    frames = []
    for text in reversed(entry.stack.split("\n")[1:]):
        place, _, name = text.strip().rpartition(" in ")
        file, _, line = place.rpartition(":")
        frames.append({"filename": file or "??", "line": int(line or 0), "name": name})
    return frames


def _segments(device: int) -> list[dict[str, Any]]:
    segments: list[dict[str, Any]] = []
    for entry in _C.memory_layout(device):
        common = {"address": entry.address, "frames": _frames(entry)}
        if entry.kind in ("small", "large"):
            segment = common | {
                "device": device,
                "total_size": entry.size,
                "stream": entry.stream,
                "segment_type": entry.kind,
                "segment_pool_id": (0, 0),
                "is_expandable": False,
                "blocks": [],
            }
            segment |= dict.fromkeys(("allocated_size", "active_size", "requested_size"), 0)
            segments.append(segment)
            continue
        block = {"size": entry.size, "requested_size": entry.requested, "state": entry.kind}
        segments[-1]["blocks"].append(common | block)
        segments[-1]["allocated_size"] += entry.size * (entry.kind == "active_allocated")
        segments[-1]["active_size"] += entry.size * (entry.kind != "inactive")
        segments[-1]["requested_size"] += entry.requested
    return segments


def _event(entry: _C.MemoryEntry) -> dict[str, Any]:
    event = {
        "action": entry.kind,
        "size": entry.requested or entry.size,
        "stream": entry.stream,
        "time_us": entry.time_us,
        "frames": _frames(entry),
    }
    is_failure = entry.kind == "oom"
    return event | ({"device_free": entry.size} if is_failure else {"addr": entry.address})


def _snapshot(device: Any = None, augment_with_fx_traces: bool = False) -> dict[str, Any]:
    devices = range(module.device_count())
    return {
        "segments": [segment for index in devices for segment in _segments(index)],
        "device_traces": [[_event(each) for each in _C.memory_events(i)] for i in devices],
        "allocator_settings": {},
        "external_annotations": [],
    }


def _memory_snapshot(mempool_id: Any = None, include_traces: bool = True) -> Any:
    if mempool_id not in (None, (0, 0)):
        refuse("torch.cuda.memory_snapshot of one pool")
    return _snapshot()["segments"]


NAMES = {
    "_record_memory_history": _record_history,
    "_snapshot": _snapshot,
    "memory_snapshot": _memory_snapshot,
    "mem_get_info": _mem_get_info,
    "set_per_process_memory_fraction": _set_fraction,
    "get_per_process_memory_fraction": lambda device=None: _fractions.get(
        module._index(device), 1.0
    ),
    "get_allocator_backend": lambda: "native",
    "memory_stats_as_nested_dict": lambda device=None: torch._C._accelerator_getDeviceStats(
        module._index(device)
    ),
    "memory_cached": module.memory_reserved,
    "max_memory_cached": module.max_memory_reserved,
    "reset_max_memory_allocated": module.reset_peak_memory_stats,
    "reset_max_memory_cached": module.reset_peak_memory_stats,
}
