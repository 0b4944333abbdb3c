"""pinion/sim_extension.h, for the driver that is registered."""

import contextlib
import ctypes
from ctypes import CFUNCTYPE, POINTER, c_int32, c_size_t, c_uint64, c_void_p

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
    )


class Extension(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("hold", CFUNCTYPE(None, c_void_p)),
        ("release", CFUNCTYPE(None, c_void_p)),
        ("fail_call", CFUNCTYPE(None, c_uint64, c_int32, c_int32)),
        ("get_counts", CFUNCTYPE(None, POINTER(Counts))),
    )


def _extension():
    return Extension.from_address(_C.extension_address("pinion.sim"))


def counts():
    result = Counts(ctypes.sizeof(Counts))
    _extension().get_counts(result)
    return result


@contextlib.contextmanager
def held(stream):
    handle = _C.stream_handle(stream.device_index, stream.stream_id)
    _extension().hold(handle)
    try:
        yield
    finally:
        _extension().release(handle)


@contextlib.contextmanager
def failing(call, persistent=False, status=ERROR):
    _extension().fail_call(call, persistent, status)
    try:
        yield
    finally:
        _extension().fail_call(0, False, status)
