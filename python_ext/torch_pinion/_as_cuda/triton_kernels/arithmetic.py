"""Mends the interpreter's arithmetic and memory accesses, and gives it CUDA's math library."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter

from ..names import refuse, refusing

Bounds = list[tuple[int, int]]  # the start and end addresses of the kernel's storages

# NumPy lacks these, so the interpreter keeps their bits in integers, and would compute with those.
_PACKED = {"bf16": (torch.bfloat16, torch.uint16), "fp8e5": (torch.float8_e5m2, torch.uint8)}


def check_supported(name: str) -> None:
    if name == "fp8e4b15":
        refuse("tl.float8e4b15 in a Triton kernel")
    if name.startswith("fp8") and name not in _PACKED:
        raise triton.CompilationError(None, None, f"type {name} not supported in this architecture")


def _is_packed(value: Any) -> bool:
    """A comparison's result has its operands' type but holds booleans, so check the data too."""
    is_handle = isinstance(value, interpreter.TensorHandle)
    return is_handle and value.data.dtype.kind == "u" and value.dtype.scalar.name in _PACKED


def _numbers(handle: Any) -> Any:
    if not _is_packed(handle):
        return handle.data
    dtype, _ = _PACKED[handle.dtype.scalar.name]
    return torch.from_numpy(np.array(handle.data)).view(dtype).float().numpy()


def _stored(numbers: Any, dtype: Any) -> Any:
    dtype = dtype.scalar
    check_supported(dtype.name)
    if dtype.name not in _PACKED:
        return interpreter.TensorHandle(numbers.astype(interpreter._get_np_dtype(dtype)), dtype)
    packed, bits = _PACKED[dtype.name]
    values = torch.from_numpy(np.array(numbers, np.float32))
    if dtype.is_fp8():  # the conversion saturates
        values = values.clamp(-torch.finfo(packed).max, torch.finfo(packed).max)
    return interpreter.TensorHandle(values.to(packed).view(bits).numpy(), dtype)


def scalar(value: float, dtype: Any) -> Any:
    return tl.tensor(_stored(np.array([value]), dtype), dtype)


def _unpacking(compute: Callable[..., Any], keeps_type: bool = True) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        packed = [each for each in args if _is_packed(each)]
        result = compute(*(_stored(_numbers(x), tl.float32) if _is_packed(x) else x for x in args))
        if packed and keeps_type and result.data.dtype.kind == "f":
            return _stored(result.data, packed[0].dtype)
        return result

    return call


def _checking(
    bounds: Bounds, access: Callable[..., Any], pointers: int, mask: int | None
) -> Callable[..., Any]:
    """The interpreter follows any address, so a stray one would corrupt or end the process."""

    def call(*args: Any, **kwargs: Any) -> Any:
        strays = args[pointers].data
        if mask is not None:
            strays = strays[np.broadcast_to(args[mask].data, strays.shape).astype(bool)]
        size = max(1, args[pointers].get_element_ty().primitive_bitwidth // 8)
        for start, end in bounds:
            strays = strays[(strays < start) | (strays > max(end - size, 0))]
        if strays.size:
            raise RuntimeError(
                "as_cuda() cannot stand in for a Triton load, store or atomic outside the tensors "
                "that the kernel was given. Check its masks, and pass tensors in place of addresses"
            )
        return access(*args, **kwargs)

    return call


# CUDA's math library, by the names of its functions for float64.
_LIBDEVICE: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name)
    for names in (
        "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2",
        "expm1 floor fmod hypot isinf isnan lgamma log log10 log1p log2 pow rsqrt signbit sin sinh",
        "sqrt tan tanh trunc",
    )
    for name in names.split()
} | {
    "abs": torch.abs,
    "cbrt": lambda x: (x.abs() ** (1 / 3)).copysign(x),
    "erfcx": torch.special.erfcx,
    "exp10": lambda x: 10**x,
    "fabs": torch.abs,
    "fdiv_rn": torch.div,
    "fdivide": torch.div,
    "finite": torch.isfinite,
    "fma": lambda x, y, z: x * y + z,
    "isfinite": torch.isfinite,
    "llrint": torch.round,
    "nearbyint": torch.round,
    "normcdf": torch.special.ndtr,
    "normcdfinv": torch.special.ndtri,
    "powi": torch.pow,
    "rint": torch.round,
    "round": lambda x: x.trunc() + (x.frac().nan_to_num() * 2).trunc(),
    "saturate": lambda x: x.nan_to_num().clamp(0, 1),
}


def _external(_: str, __: str, symbol: str, args: list[Any], dtype: Any, ___: bool) -> Any:
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    if name not in _LIBDEVICE and name.endswith(("f", "d")):  # a suffix for the arguments' type
        name = name[:-1]
    if name not in _LIBDEVICE or not symbol.startswith("__nv_"):
        refuse(f"the external function {symbol} in a Triton kernel")
    values = [torch.from_numpy(np.array(_numbers(each), np.float64)) for each in args]
    return _stored(_LIBDEVICE[name](*values).numpy(), dtype)


def mend_builder(scope: Any, builder: Any, bounds: Bounds) -> None:
    convert, atomic = builder.create_fp_to_fp, builder.create_atomic_rmw

    def cast(source: Any, dtype: Any, rounding: Any = None) -> Any:
        if rounding == interpreter._ir.ROUNDING_MODE.RTZ:
            return convert(source, dtype, rounding)
        return _stored(_numbers(source), dtype)

    def update(operation: Any, pointers: Any, values: Any, mask: Any, *order: Any) -> Any:
        if not _is_packed(values) or operation != interpreter._ir.ATOMIC_OP.FADD:
            return atomic(operation, pointers, values, mask, *order)
        before = np.zeros_like(values.data)
        for index in map(tuple, np.argwhere(mask.data)):  # one by one, as addresses may repeat
            address, value, on = (np.array([x.data[index]]) for x in (pointers, values, mask))
            old = interpreter._interpreter.load(address, on, value, value.dtype)
            both = interpreter.TensorHandle(np.stack([old, value]), values.dtype)
            total = _stored(_numbers(both).sum(0), values.dtype)
            interpreter._interpreter.store(address, total.data, on)
            before[index] = old[0]
        return interpreter.TensorHandle(before, values.dtype)

    def check(condition: Any, message: str) -> None:
        if not condition:
            raise RuntimeError(f"CUDA error: device-side assert triggered: {message}")

    mended = {
        name: _unpacking(getattr(builder, name))
        for name in ("binary_op", "unary_op", "ternary_op", "create_fma")
    } | {
        "cast_impl": cast,
        "create_fp_to_fp": cast,
        "get_bf16": lambda value: _stored(np.array([value]), tl.bfloat16),
        "create_dot": _unpacking(builder.create_dot, keeps_type=False),
        "create_masked_load": _checking(bounds, builder.create_masked_load, 0, 1),
        "create_masked_store": _checking(bounds, builder.create_masked_store, 0, 2),
        "create_atomic_cas": _checking(bounds, builder.create_atomic_cas, 0, None),
        "create_atomic_rmw": _checking(bounds, update, 1, 3),
        "create_assert": check,
        "create_extern_elementwise": _external,
        "create_inline_asm": refusing("tl.inline_asm_elementwise"),
    }
    for name, function in mended.items():
        scope.set_attr(builder, name, function)
