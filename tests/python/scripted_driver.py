"""A driver whose operators are Python functions, written against operator_extension.h.

Its device memory is the process's own, so kernels see it as CPU tensors.
"""

import ctypes
import traceback
from ctypes import (
    POINTER,
    c_char_p,
    c_double,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)

import torch
from support import built_library
from torch.utils._pytree import tree_map_only

OK, ERROR, UNSUPPORTED = 0, 1, 5
STRIDED, NUMBERS = 1, 2
DTYPES = [None, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOAT32_NAMES = ("state_steps", "lr", "grad_scale", "found_inf", "inv_scale")
WIDE_NAMES = ("weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd")
WIDE_NAMES += ("mean", "rstd", "attn_mask", "logsumexp")


class Tensor(ctypes.Structure):
    _fields_ = (
        ("address", c_void_p),
        ("type", c_int32),
        ("rank", c_uint32),
        ("count", c_uint64),
        ("sizes", c_uint64 * 8),
        ("strides", c_uint64 * 8),
    )

    def read(self):
        if self.type == 0:  # a gradient that is not asked for
            assert (self.address, self.count) == (None, 0)
            return None
        sizes, strides, dtype = (
            self.sizes[: self.rank],
            self.strides[: self.rank],
            DTYPES[self.type],
        )
        assert self.count == torch.Size(sizes).numel()
        if self.count == 0:
            return torch.empty(sizes, dtype=dtype)
        span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        memory = (ctypes.c_char * (span * dtype.itemsize)).from_address(self.address)
        return torch.frombuffer(memory, dtype=dtype).as_strided(sizes, strides)


class Value(ctypes.Structure):
    def read(self):
        readers = [
            lambda: None,
            lambda: self.tensor.contents.read(),
            lambda: self.integer,
            lambda: self.real,
            lambda: self.text.decode(),
            lambda: [item.read() for item in self.items[: self.count]],
        ]
        return readers[self.kind]()


Value._fields_ = (
    ("kind", c_int32),
    ("tensor", POINTER(Tensor)),
    ("integer", c_int64),
    ("real", c_double),
    ("text", c_char_p),
    ("items", POINTER(Value)),
    ("count", c_size_t),
)


class Call(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("data", c_void_p),
        ("flags", c_uint32),
        ("type", c_int32),
        ("_arguments", POINTER(Value)),
        ("argument_count", c_size_t),
        ("_results", POINTER(Tensor)),
        ("result_count", c_size_t),
        ("_scratch", ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t)),
        ("seed", c_uint64),
        ("offset", c_uint64),
    )

    @property
    def dtype(self):
        return DTYPES[self.type]

    @property
    def arguments(self):
        return [value.read() for value in self._arguments[: self.argument_count]]

    @property
    def results(self):
        return [tensor.read() for tensor in self._results[: self.result_count]]

    def scratch(self, size):
        return self._scratch(ctypes.addressof(self), size)


KERNEL = ctypes.CFUNCTYPE(c_int32, c_int32, c_void_p, POINTER(Call))


class Operator(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("types", c_uint32),
        ("flags", c_uint32),
        ("kernel", KERNEL),
        ("data", c_void_p),
    )


class Extension(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("operators", POINTER(Operator)), ("count", c_size_t))


_kept = []


def operator(name, kernel=None, flags=0, dtypes=DTYPES[1:]):
    """`kernel(call)` returns a status, or None for success. By default the CPU does the work."""

    def run(device, stream, call):
        try:
            return (kernel or on_cpu(name, flags))(call.contents) or OK
        except BaseException:
            traceback.print_exc()
            return ERROR

    types = sum(1 << DTYPES.index(dtype) for dtype in dtypes)
    return Operator(name.encode(), types, flags, KERNEL(run))


def driver_with(*operators):
    """Returns the path to register."""
    path = built_library("test_driver_scripted")
    _kept.append((operators, (Operator * len(operators))(*operators)))
    extension = Extension.in_dll(ctypes.CDLL(path), "scripted_operators")
    extension.struct_size = ctypes.sizeof(Extension)
    extension.operators, extension.count = _kept[-1][1], len(operators)
    return path


def opencl_with_only(names, change=lambda entry: None):
    """Returns the path of the opencl driver, which from now on lists no other operators."""
    path = built_library("pinion_driver_opencl")
    table = ctypes.CDLL(path).pinion_driver
    table.restype = POINTER(c_void_p * 10)
    get_extension = ctypes.CFUNCTYPE(POINTER(Extension), c_char_p)(table().contents[9])
    extension = get_extension(b"pinion.operators").contents
    listed = {each.name.decode(): each for each in extension.operators[: extension.count]}
    _kept.append((Operator * len(names))(*map(listed.__getitem__, names)))
    for entry in _kept[-1]:
        change(entry)
    extension.operators, extension.count = _kept[-1], len(names)
    return path


def on_cpu(name, flags=0, change=None):
    """A plain form's kernel. It checks the header's promises, and declines what the CPU refuses.

    `change(inputs)` may replace arguments, by name.
    """
    base, _, overload = name.removeprefix("aten::").partition(".")
    op = getattr(getattr(torch.ops.aten, base), overload or "default")
    schema = [argument for argument in op._schema.arguments if not argument.is_out]

    def kernel(call):
        inputs = {}
        for argument, value in zip(schema, call.arguments, strict=True):
            inputs[argument.name] = _checked(argument, value, call, flags)
        if torch.Tag.pointwise in op.tags:
            shapes = {
                value.shape for value in inputs.values() if torch.is_tensor(value) and value.dim()
            }
            assert shapes <= {call.results[0].shape}
        if "norm" in name and call.dtype.itemsize == 2:  # the CPU wants one dtype for statistics
            inputs = tree_map_only(torch.Tensor, torch.Tensor.float, inputs)
        if "dtype" in inputs:  # an in-place call keeps its own
            inputs["dtype"] = call.results[0].dtype
        if base == "arange":
            inputs["out"] = torch.empty(0, dtype=call.dtype)
        if "generator" in inputs:
            inputs["generator"] = torch.Generator().manual_seed(hash((call.seed, call.offset)))
        if change:
            change(inputs)
        try:
            computed = op(**inputs)
        except (RuntimeError, IndexError):
            return UNSUPPORTED
        computed = computed if isinstance(computed, tuple) else [computed][: call.result_count]
        for result, values in zip(call.results, computed, strict=True):
            if result is None:
                continue
            assert result.shape == values.shape, name
            assert result.dtype == values.dtype or "norm" in name, name
            assert flags & STRIDED or result.is_contiguous()
            result.copy_(values)
        return OK

    return kernel


def _checked(argument, value, call, flags):
    kind = str(argument.real_type)
    if value is None or ("Tensor" in kind and isinstance(value, list)):
        return value and [_checked(argument, item, call, flags) for item in value]
    if "Tensor" in kind:
        dtype = torch.bool if argument.name in ("condition", "mask") else call.dtype
        if not torch.is_tensor(value):
            assert flags & NUMBERS or argument.name == "lr"
            return torch.tensor(value, dtype=dtype)
        assert value.numel() > 0
        assert flags & STRIDED or value.is_contiguous()
        free = argument.name in ("pivots", "LU_pivots", "weights")
        if argument.name in FLOAT32_NAMES or (argument.name in WIDE_NAMES and dtype.itemsize == 2):
            free = value.dtype == torch.float32
        index = argument.name in ("index", "indices", "target") and value.dtype == torch.int64
        assert free or index or value.dtype == dtype
    elif "number" in kind:
        assert isinstance(value, float) == call.dtype.is_floating_point
        return bool(value) if call.dtype == torch.bool else value
    elif argument.name == "dim":
        assert all(dim >= 0 for dim in (value if isinstance(value, list) else [value]))
    elif kind == "List[bool]":
        return list(map(bool, value))
    elif "ScalarType" in kind:
        return DTYPES[value]
    return bool(value) if kind in ("bool", "Optional[bool]") else value
