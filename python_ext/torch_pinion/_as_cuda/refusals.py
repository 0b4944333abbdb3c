"""Refuses the dtypes, operators and CPU scalars that the CPU takes and CUDA does not."""

import functools
import importlib.util
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .rules import rule

Arguments = dict[str, Any]


def named(op: Any, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    return {each.name: arg for each, arg in zip(op._schema.arguments, args, strict=False)} | kwargs


def _type_name(dtype: torch.dtype) -> str:
    return torch.empty(0, dtype=dtype, device="cpu").type()[len("torch.") : -len("Tensor")]


# Dtypes

INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_HALVES = (torch.float16, torch.bfloat16)
_COMPLEX = (torch.complex32, torch.complex64, torch.complex128)
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_RARE = _UNSIGNED + FLOAT8

# For each CUDA kernel, the operators that use it and the dtypes that only the CPU has.
LACKING: dict[str, tuple[str, tuple[torch.dtype, ...]]] = {
    "addmm_cuda": ("mm addmm addbmm _addmm_activation", INTEGERS + FLOAT8),
    "addmv_impl_cuda": ("mv addmv", INTEGERS),
    "baddbmm_cuda": ("bmm baddbmm _trilinear", INTEGERS),
    "dot": ("dot vdot", INTEGERS),
    "avg_pool2d_out_cuda_frame": ("avg_pool2d", INTEGERS),
    "avg_pool3d_out_cuda": ("avg_pool3d", INTEGERS),
    "max_pool2d_with_indices_out_cuda_frame": ("max_pool2d_with_indices", INTEGERS),
    "max_pool3d_with_indices_out_frame": ("max_pool3d_with_indices", INTEGERS),
    "upsample_bicubic2d_out_frame": ("upsample_bicubic2d", (torch.uint8,)),
    "upsample_bilinear2d_out_frame": (
        "upsample_bilinear2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa",
        (torch.uint8,),
    ),
    "histc": ("histc", (torch.bfloat16,)),
    "igamma_cuda": ("igamma", _HALVES),
    "igammac_cuda": ("igammac", _HALVES),
    "masked_scale": ("native_dropout_backward", (torch.bool, *INTEGERS, *_COMPLEX)),
    "embedding_backward": ("embedding_dense_backward", _COMPLEX),
    "silu_backward_cuda": ("silu_backward", _COMPLEX),
    "addcmul_cuda": ("addcmul", (torch.complex32,)),
    "abs_cuda": ("abs", (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)),
    "mul_cuda": ("mul", _RARE),
    "aminmax_cuda": ("aminmax", _RARE),
    "nonzero_cuda": ("nonzero_static", _RARE),
    "roll_cuda": ("roll", _RARE),
    "topk_out_cuda": ("topk", _RARE),
    "index_cuda": ("index", _UNSIGNED),
    "cuda_scatter_fill_base_kernel_func": ("scatter.value scatter_.value", _UNSIGNED),
    "cuda_scatter_gather_base_kernel_func": ("scatter_add scatter_reduce", _UNSIGNED),
}
if torch.__version__ < "2.12":
    LACKING["angle_cuda"] = ("angle", _HALVES)
    LACKING["_embedding_bag_per_sample_weights_backward_cuda"] = (
        "_embedding_bag_per_sample_weights_backward",
        (torch.bfloat16,),
    )


def _refuse_dtypes(
    kernel: str,
    names: str,
    dtypes: tuple[torch.dtype, ...],
    when: Callable[[Arguments], bool] = lambda _: True,
) -> None:
    @rule(*names.split(), dtypes=dtypes)
    def refuse(op: Any, *args: Any, **kwargs: Any) -> Any:
        is_binary = torch.Tag.pointwise in op.tags and len(args) > 1
        dtype = torch.result_type(*args[:2]) if is_binary else args[0].dtype
        # Most kernels return for empty operands before they look at the dtype.
        has_work = kernel == "dot" or all(x.numel() for x in args if isinstance(x, Tensor))
        if dtype in dtypes and has_work and when(named(op, args, kwargs)):
            raise NotImplementedError(f"\"{kernel}\" not implemented for '{_type_name(dtype)}'")
        return NotImplemented


for _kernel, _lacks in LACKING.items():
    _refuse_dtypes(_kernel, *_lacks)
for _kernel, _name in (("and_cuda", "all"), ("or_cuda", "any")):
    _refuse_dtypes(_kernel, _name, (torch.complex32, *_RARE), lambda x: x["self"].numel() > 1)
_refuse_dtypes(
    "cuda_scatter_gather_base_kernel_func",
    "scatter_reduce scatter.reduce scatter_.reduce scatter.reduce_out",
    (torch.bool, *_COMPLEX),
    lambda given: given["reduce"] not in ("sum", "add"),
)


@rule("_embedding_bag_backward", "_embedding_bag_dense_backward", dtypes=[torch.bfloat16])
def _refuse_largest_of_bags(op: Any, *args: Any, **kwargs: Any) -> Any:
    if takes_largest(named(op, args, kwargs)):
        raise NotImplementedError(
            "\"embedding_bag_backward_cuda_max\" not implemented for 'BFloat16'"
        )
    return NotImplemented


def takes_largest(embedding_bag: Arguments) -> bool:
    return bool(embedding_bag["mode"] == 2)


@rule("histc", dtypes=[torch.float16])
def _refuse_half_histogram(*_: Any, **__: Any) -> None:
    raise RuntimeError("HalfTensor is not supported")


@rule("convolution", "_convolution", dtypes=INTEGERS)
def _refuse_integer_convolution(_: Any, input: Tensor, *__: Any, **___: Any) -> Any:
    if input.dtype not in INTEGERS or input.numel() == 0:
        return NotImplemented
    if input.dtype in (torch.int16, torch.int64):
        name = _type_name(input.dtype)
        raise RuntimeError(f"getCudnnDataTypeFromScalarType() not supported for {name}")
    raise RuntimeError("GET was unable to find an engine to execute this computation")


@rule("native_layer_norm", "native_group_norm", dtypes=_HALVES)
def _refuse_wider_parameters(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Of CUDA's norms, only batch norm takes float32 parameters with a narrower input."""
    input, *parameters = _tensors(list(named(op, args, kwargs).values()))
    for each in parameters:
        if each.dtype != input.dtype and input.numel():
            expected, found = _type_name(input.dtype), _type_name(each.dtype)
            raise RuntimeError(f"expected scalar type {expected} but found {found}")
    return NotImplemented


# Operators

CPU_ONLY = """
    histogram _histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors
    _upsample_inter_area2d _upsample_lanczos2d_aa _upsample_lanczos2d_aa_backward
    _add_relu _spdiags slow_conv3d_forward to_mkldnn quantized_gru quantized_lstm
    _convert_weight_to_int4pack_for_cpu _weight_int4pack_mm_for_cpu
    _dyn_quant_matmul_4bit _dyn_quant_pack_4bit_weight
"""


@rule(*CPU_ONLY.split())
def _refuse_operator(op: Any, *_: Any, **__: Any) -> None:
    raise NotImplementedError(
        f"Could not run '{op.name()}' with arguments from the 'CUDA' backend. This could be "
        "because the operator doesn't exist for this backend, or was omitted during the "
        "selective/custom build process (if using custom build)."
    )


@rule("_scaled_mm", "_scaled_mm_v2")
def _refuse_float8_products(*_: Any, **__: Any) -> None:
    raise RuntimeError(
        "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or 8.9, "
        "or ROCm MI300+"
    )


@rule("_int_mm")
def _refuse_small_integer_products(_: Any, self: Tensor, mat2: Tensor, **__: Any) -> Any:
    if self.dim() == mat2.dim() == 2:
        if (rows := self.size(0)) <= 16:
            raise RuntimeError(f"self.size(0) needs to be greater than 16, but got {rows}")
        for name, size in (("self", self.size(1)), ("mat2", mat2.size(1))):
            if size == 0 or size % 8:
                raise RuntimeError(
                    f"{name}.size(1) needs to be greater than 0 and a multiple of 8, but got {size}"
                )
    return NotImplemented


@rule("linalg_lstsq")
def _refuse_cpu_solvers(*_: Any, driver: str | None = None, **__: Any) -> Any:
    if driver is not None and driver.lower() != "gels":
        raise RuntimeError(
            "torch.linalg.lstsq: `driver` other than `gels` is not supported on CUDA"
        )
    return NotImplemented


# CPU scalars


@functools.cache
def checking_wrappers() -> dict[str, str]:
    """For each operator whose generated CUDA wrapper compares devices, that wrapper's name.

    Only the declarations tell, and unlike the dispatcher they are the same in a CPU-only wheel.
    """
    spec = importlib.util.find_spec("torchgen")
    assert spec is not None
    path = Path(str(spec.origin)).parent / "packaged/ATen/native/native_functions.yaml"
    entries = dict(each.split("(", 1) for each in path.read_text("utf-8").split("\n- func: ")[1:])
    has_kernel = re.compile(r"\n    (\w+, ?)*CUDA[,:]|\n  ufunc_inner_loop:").search
    delegate_of = re.compile(r"\n  structured_delegate: ([\w.]+)").search
    wrappers = {}
    for name, entry in entries.items():
        signature = entry.partition(") -> ")[0]
        if "Tensor" not in signature or "\n  device_check: NoCheck" in entry:
            continue
        delegate = delegate_of(entry)
        if has_kernel(entries[delegate[1]] if delegate else entry):
            base, _, overload = name.partition(".")
            suffix = "_out" if "!)" in signature.partition("*")[2] else ""
            if delegate or "\n  structured: True" in entry:
                method = f"{base}{suffix}_{overload}" if overload else base + suffix
            else:
                method = f"{overload}_{base}{suffix}"
            wrappers[f"{base}.{overload or 'default'}"] = f"wrapper_CUDA_{method}"
    return wrappers


def _tensors(value: Any) -> Iterable[Tensor]:
    return (x for x in (value if isinstance(value, list) else [value]) if isinstance(x, Tensor))


def _cuda_name(tensor: Tensor) -> str:
    return "cpu" if tensor.is_cpu else f"cuda:{tensor.device.index}"


@rule(*checking_wrappers(), cpu_scalar=True)
def _compare_devices(op: Any, *args: Any, **kwargs: Any) -> Any:
    given, formals = named(op, args, kwargs), op._schema.arguments
    checked = [x for x in formals if x.is_out] + [x for x in formals if not x.kwarg_only]
    devices = [(x.name, _cuda_name(each)) for x in checked for each in _tensors(given[x.name])]
    for name, device in devices:
        if device != devices[0][1]:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but got {name} is on {device}, "
                f"different from other tensors on {devices[0][1]} (when checking argument in "
                f"method {checking_wrappers()[op.__name__]})"
            )
    return NotImplemented


_TWO_DEVICES = (
    "Expected all tensors to be on the same device, but found at least two devices, {} and cpu!"
)
_ADDCMUL = (
    "CPU Scalar support for {} argument is not supported when calling addcmul on CUDA tensors."
)
_SWAP = (
    " However, CPU Scalar support for tensor2 is supported, please swap your tensor1 and tensor2 "
    "terms."
)

# Arguments that the kernel itself refuses on the CPU. Those of lerp and smooth_l1_loss fail an
# internal assertion there, whose text is not repeated.
ON_DEVICE = (
    ("addcdiv", "self tensor1 tensor2", _TWO_DEVICES),
    ("addcmul", "self", _ADDCMUL.format("self")),
    ("addcmul", "tensor1", _ADDCMUL.format("tensor1") + _SWAP),
    ("binary_cross_entropy mse_loss smooth_l1_loss", "self target", _TWO_DEVICES),
    ("index_fill", "self index", _TWO_DEVICES),
    ("lerp", "self end", _TWO_DEVICES),
    (
        "masked_fill",
        "mask",
        "expected self and mask to be on the same device, but got mask on cpu and self on {}",
    ),
)


def _refuse_scalars(names: str, arguments: str, message: str) -> None:
    @rule(*names.split(), cpu_scalar=True)
    def refuse(op: Any, *args: Any, **kwargs: Any) -> Any:
        given = named(op, args, kwargs)
        if any(given[name].is_cpu for name in arguments.split()):
            device = next(x for x in _tensors(list(given.values())) if not x.is_cpu)
            raise RuntimeError(message.format(_cuda_name(device)))
        return NotImplemented


for _row in ON_DEVICE:
    _refuse_scalars(*_row)
