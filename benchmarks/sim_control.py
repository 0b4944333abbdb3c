"""pinion/sim_extension.h, for the driver that is registered."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import CFUNCTYPE, POINTER, c_int32, c_size_t, c_uint64, c_void_p
from typing import Any

from torch_pinion import _C

ERROR, OUT_OF_MEMORY, DEVICE_LOST = 1, 3, 4


class Counts(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("calls", c_uint64),
        ("injected_failures", c_uint64),
        ("bytes_to_device", c_uint64),
        ("bytes_to_host", c_uint64),
        ("device_bytes", c_uint64),
        ("pinned_bytes", c_uint64),
        ("events", c_uint64),
        ("launches", c_uint64),
        ("waits", c_uint64),
    )


class Extension(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("hold", CFUNCTYPE(None, c_void_p)),
        ("release", CFUNCTYPE(None, c_void_p)),
        ("fail_call", CFUNCTYPE(None, c_uint64, c_int32, c_int32)),
        ("get_counts", CFUNCTYPE(None, POINTER(Counts))),
    )


def _extension() -> Extension:
    return Extension.from_address(_C.extension_address("pinion.sim"))


def counts() -> Counts:
    result = Counts(ctypes.sizeof(Counts))
    _extension().get_counts(result)
    return result


@contextlib.contextmanager
def held(stream: Any) -> Iterator[None]:
    handle = stream.native_handle
    _extension().hold(handle)
    try:
        yield
    finally:
        _extension().release(handle)


@contextlib.contextmanager
def failing(call: int, persistent: bool = False, status: int = ERROR) -> Iterator[None]:
    _extension().fail_call(call, persistent, status)
    try:
        yield
    finally:
        _extension().fail_call(0, False, status)
