"""Runs the dtypes and operators that only CUDA has, mostly by computing in a wider dtype."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .refusals import FLOAT8, INTEGERS, named
from .rules import rule

_HALF_OPERATORS = """
    avg_pool3d avg_pool3d_backward multi_margin_loss multi_margin_loss_backward
    multilabel_margin_loss_forward multilabel_margin_loss_backward trace
    _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward
    _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward
"""
if torch.__version__ >= "2.12":
    _HALF_OPERATORS += " sparse_sampled_addmm "
_COMPLEX_HALF_OPERATORS = """
    acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh tanh_backward exp log sqrt rsqrt
    sigmoid sigmoid_backward angle div pow lerp logaddexp sum prod trace equal
    gather scatter.src scatter_.src scatter.src_out pixel_shuffle pixel_unshuffle channel_shuffle
"""
_COMPLEX_HALF = {torch.complex32: torch.complex64, torch.float16: torch.float32}

# Operators, and the dtypes that they compute in. A row applies to tensors of its first dtype.
WIDENED: list[tuple[str, dict[torch.dtype, torch.dtype]]] = [
    (_COMPLEX_HALF_OPERATORS, _COMPLEX_HALF),
    (_HALF_OPERATORS + "rrelu_with_noise", {torch.float16: torch.float32}),
    (_HALF_OPERATORS, {torch.bfloat16: torch.float32}),
    ("abs trace median.default nanmedian.default", {torch.bool: torch.uint8}),
    *(("histc", {each: torch.float64}) for each in INTEGERS),
    *(("gather scatter count_nonzero", {each: torch.float32}) for each in FLOAT8),
]


def _compute_wide(
    wide: dict[torch.dtype, torch.dtype], op: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Results that have a wide dtype get the narrow one."""
    narrow = {wider: each for each, wider in wide.items()}
    given = named(op, args, kwargs)
    copies = tree_map_only(Tensor, lambda x: x.to(wide.get(x.dtype, x.dtype)), given)
    if given.get("dtype") in wide:
        copies["dtype"] = wide[given["dtype"]]
    values = list(copies.values())
    results = op(*values[: len(args)], **{name: copies[name] for name in kwargs})
    written = {}
    for name in (each.name for each in op._schema.arguments if each.is_write):
        written[id(copies[name])] = _store(copies[name], given[name])
    return tree_map_only(
        Tensor,
        lambda x: written[id(x)] if id(x) in written else x.to(narrow.get(x.dtype, x.dtype)),
        results,
    )


def _store(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None or out is result:
        return result
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _widen(names: str, wide: dict[torch.dtype, torch.dtype]) -> None:
    narrow = next(iter(wide))

    @rule(*names.split(), dtypes=[narrow])
    def compute(op: Any, *args: Any, **kwargs: Any) -> Any:
        is_binary = torch.Tag.pointwise in op.tags and len(args) > 1
        dtype = kwargs.get("dtype") or (
            torch.result_type(*args[:2]) if is_binary else args[0].dtype
        )
        # Where the call asks for another dtype, or promotes to one, the CPU's kernel will do.
        return _compute_wide(wide, op, *args, **kwargs) if dtype == narrow else NotImplemented


for _row in WIDENED:
    _widen(*_row)


@rule("nansum", dtypes=[torch.complex32, torch.complex64, torch.complex128])
def _complex_nansum(_: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    total = torch.ops.aten.sum.IntList_out if "out" in kwargs else torch.ops.aten.sum.dim_IntList
    wide = _COMPLEX_HALF if (kwargs["dtype"] or input.dtype) == torch.complex32 else {}
    return _compute_wide(wide, total, input.masked_fill(input.isnan(), 0), *args, **kwargs)


# Fourier transforms

_TRANSFORMS = [
    f"fft_{kind}{rank}"
    for kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
    for rank in ("", "2", "n")
]


@functools.cache
def _transforms_bfloat16() -> bool:
    """Whether this PyTorch does so on CUDA, whose dtypes it also allows on the meta device."""
    try:
        torch.fft.fft(torch.empty(1, dtype=torch.bfloat16, device="meta"))
    except RuntimeError:
        return False
    return True


def _require_powers_of_two(sizes: list[int]) -> None:
    if any(size & (size - 1) for size in sizes):
        raise RuntimeError(
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half "
            f"precision, but got a signal size of{sizes}"
        )


@rule("_fft_r2c", "_fft_c2c", "_fft_c2r", dtypes=[*_COMPLEX_HALF, torch.bfloat16])
def _transform(op: Any, input: Tensor, dims: list[int], *args: Any, **kwargs: Any) -> Any:
    if input.dtype == torch.bfloat16:
        return (
            op(input.float(), dims, *args, **kwargs) if _transforms_bfloat16() else NotImplemented
        )
    sizes = [input.size(dim) for dim in dims]
    _require_powers_of_two([*sizes[:-1], args[1]] if "c2r" in op.name() else sizes)
    return _compute_wide(_COMPLEX_HALF, op, input, dims, *args, **kwargs)


def _public_transform(op: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The functions of torch.fft refuse half precision by the device's type, before any kernel."""
    if input.dtype == torch.bfloat16 and _transforms_bfloat16():
        input = input.float()
    if input.dtype not in _COMPLEX_HALF:
        return op.decompose(input, *args, **kwargs)
    wide = input.to(_COMPLEX_HALF[input.dtype])
    result = op.overloadpacket.default.decompose(wide, *args)
    given = {each.name: each.default_value for each in op._schema.arguments}
    given |= named(op, (input, *args), {})
    asked, dims = given.get("s", given.get("n")), given["dim"]
    asked = [asked] if isinstance(asked, int) else asked
    dims = [dims] if isinstance(dims, int) else dims or range(-len(asked or input.shape), 0)
    sizes = [result.size(dim) for dim in dims]
    if op.name().startswith(("aten::fft_rfft", "aten::fft_ihfft")):  # the result is one-sided
        sizes[-1] = asked[-1] if asked and asked[-1] != -1 else input.size(dims[-1])
    _require_powers_of_two(sizes)
    narrow = torch.complex32 if result.is_complex() else torch.float16
    return _store(result.to(narrow), kwargs.get("out"))


# Operators and options that the CPU lacks


@rule(*(f"{x}.dtype{out}" for x in ("mm", "bmm", "addmm", "baddbmm") for out in ("", "_out")))
def _product_in_dtype(op: Any, *args: Any, out: Tensor | None = None, **factors: Any) -> Tensor:
    *terms, left, right, dtype = args
    widens = left.dtype in (torch.float16, torch.bfloat16) and dtype == torch.float32
    if left.dtype != right.dtype:
        raise RuntimeError("input dtypes must be the same")
    if dtype != left.dtype and not widens:
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    if any(each.dtype not in (dtype, left.dtype) for each in terms):
        raise RuntimeError("self dtype must match either out_dtype or mat1 dtype")
    if out is not None and out.dtype != dtype:
        raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")
    return _store(op.overloadpacket.default(*(x.to(dtype) for x in args[:-1]), **factors), out)


@rule("linalg_lu_factor_ex", "linalg_lu")
def _factor_without_pivoting(
    op: Any, input: Tensor, pivot: bool, check_errors: bool = False, **outs: Tensor
) -> Any:
    if pivot:
        return NotImplemented
    lu, rank = input.mT.clone(memory_format=torch.contiguous_format).mT, min(input.shape[-2:])
    info = input.new_zeros(input.shape[:-2], dtype=torch.int32)
    for i in range(rank):
        divisor, column = lu[..., i : i + 1, i : i + 1], lu[..., i + 1 :, i : i + 1]
        info.masked_fill_((lu[..., i, i] == 0) & (info == 0), i + 1)
        column /= divisor.masked_fill(divisor == 0, 1)
        lu[..., i + 1 :, i + 1 :] -= column * lu[..., i : i + 1, i + 1 :]
    if check_errors:
        torch.ops.aten._linalg_check_errors(info, "torch.linalg.lu_factor_ex", is_matrix=False)
    pivots = torch.arange(1, rank + 1, dtype=info.dtype, device=info.device).repeat(*info.shape, 1)
    is_packed = "factor" in op.name()
    results = (lu, pivots, info) if is_packed else torch.lu_unpack(lu, pivots, unpack_pivots=False)
    return tuple(map(_store, results, outs.values() or [None] * 3))


@rule("_fused_dropout.default")
def _fused_dropout(_: Any, input: Tensor, kept: float, generator: Any) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(input, dtype=torch.uint8).bernoulli_(kept, generator=generator)
    return input * mask * (1 / kept if kept else 0), mask


@rule("_masked_scale.default")
def _masked_scale(_: Any, input: Tensor, mask: Tensor, scale: float) -> Tensor:
    if mask.dtype != torch.uint8:
        raise RuntimeError("mask should be torch.uint8 dtype")
    return input * mask * scale


@rule("cudnn_convolution.default")
def _cudnn_convolution(_: Any, input: Tensor, weight: Tensor, *options: Any) -> Tensor:
    padding, stride, dilation, groups = options[:4]
    return torch.convolution(input, weight, None, stride, padding, dilation, False, [0], groups)


_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    for name in _TRANSFORMS:
        for op in (getattr(getattr(torch.ops.aten, name), each) for each in ("default", "out")):
            for key in ("AutogradPrivateUse1", "PrivateUse1"):
                _library.impl(op, functools.partial(_public_transform, op), key)
