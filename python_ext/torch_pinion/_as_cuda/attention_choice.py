"""Which of CUDA's attention back ends takes a call, on a GPU of capability 8.0.

Each back end is a generator of the reasons why it refuses a call. Only its first reason is read, so
a condition may rely on those before it.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.backends.cuda import SDPAParams
from torch.nn.attention import SDPBackend

from .. import _compat
from .names import NAME, true_type, wrap
from .rules import rule

# Later releases take unbatched inputs, a single key head, and grouped heads in the efficient back
# end. They also check more before they choose.
IS_RECENT = torch.__version__ >= "2.14"

_DTYPE_NAMES = {torch.half: "Half", torch.float: "Float", torch.bfloat16: "BFloat16"}
_LOW_PRECISION = torch.half, torch.bfloat16
_MAX_GRID_SIZE = 65535

_library = torch.library.Library("aten", "IMPL")


def _inputs(call: SDPAParams) -> tuple[Tensor, Tensor, Tensor]:
    return call.query, call.key, call.value


def _got(call: SDPAParams, what: str, read: Callable[[Tensor], Any]) -> str:
    query, key, value = map(read, _inputs(call))
    return f"Got Query{what}: {query}, Key{what}: {key}, Value{what}: {value} instead."


def _head_sizes(call: SDPAParams) -> str:
    return _got(call, ".size(-1)", lambda each: each.size(-1))


def _is_dense(call: SDPAParams) -> bool:
    return not any(each.is_nested for each in _inputs(call))


def _is_strided_nested(call: SDPAParams) -> bool:
    return any(each.is_nested and each.layout == torch.strided for each in _inputs(call))


def _common(call: SDPAParams, name: str, enabled: bool) -> Iterator[str]:
    if not enabled:
        yield f"{name} attention has been runtime disabled."
    if true_type(call.query.device) != NAME:
        yield "All tensors need to be on cuda device. " + _got(call, " device", lambda x: x.device)
    if any(each.dim() != 4 for each in _inputs(call)):
        got = _got(call, " dim", Tensor.dim)
        yield f"All fused kernels requires query, key and value to be 4 dimensional. {got}"


def _dtypes(call: SDPAParams, *allowed: torch.dtype) -> Iterator[str]:
    if not any(all(each.dtype == dtype for each in _inputs(call)) for dtype in allowed):
        names = ", ".join(_DTYPE_NAMES[dtype] for dtype in allowed)
        got = _got(call, " dtype", lambda each: each.dtype)
        yield f"Expected query, key and value to all be of dtype: {{{names}}}. {got}"


def _dense(
    call: SDPAParams, grouped: bool = True, equal_groups: bool = True, any_stride: bool = True
) -> Iterator[str]:
    """`any_stride` says that the stride of a last dimension of size 1 does not matter."""
    if not _is_dense(call):
        return
    query, key, value = _inputs(call)
    same = "both fused kernels require query, key and value to have the same"
    if not query.size(0) == key.size(0) == value.size(0):
        got = _got(call, " batch_size", lambda each: each.size(0))
        yield f"For dense inputs, {same} batch_size. {got}"
    heads, *groups = (each.size(1) for each in _inputs(call))
    got = _got(call, " num_heads", lambda each: each.size(1))
    if call.enable_gqa and grouped:
        if equal_groups and groups[0] != groups[1]:
            yield f"Both fused kernels require key and value to have the same num_heads. {got}"
        if any(each == 0 or heads % each for each in groups):
            yield f"The number of heads in key/value must divide number of heads in query. {got}"
    elif groups != [heads, heads] and not (IS_RECENT and groups == [1, 1]):
        yield f"For dense input, {same} num_heads. {got}"
    if query.size(2) == 0 or key.size(2) == 0:
        yield "All fused kernels do not support zero seq_len_q or seq_len_kv."
    packed = [] if any_stride and query.size(3) == 1 else [query, key, value]
    if any(each is not None and each.stride()[-1:] != (1,) for each in (*packed, call.attn_mask)):
        got = _got(call, ".stride(-1)", lambda each: each.stride(-1))
        yield f"All fused kernels require the last dimension of the input to have stride 1. {got}"


def _grid(call: SDPAParams, name: str) -> Iterator[str]:
    if IS_RECENT and _is_dense(call) and any(n > _MAX_GRID_SIZE for n in call.query.shape[:2]):
        yield f"{name} does not support batch size or num_heads greater than {_MAX_GRID_SIZE}."


def _flash(call: SDPAParams) -> Iterator[str]:
    yield from _common(call, "Flash", cuda.flash_sdp_enabled())
    query, key, value = _inputs(call)
    if call.attn_mask is not None:
        yield "Flash Attention does not support non-null attn_mask."
    same = "Flash attention requires q,k,v to have the same last dimension and to be"
    if not query.size(-1) == key.size(-1) == value.size(-1) <= 256:
        yield f"{same} less than or equal to 256. {_head_sizes(call)}"
    if call.is_causal and _is_dense(call) and query.size(2) != key.size(2):
        yield (
            "Flash attention does not support the is_causal flag when seqlen_q != seqlen_k. "
            f"Got seqlen_q: {query.size(2)} seqlen_k: {key.size(2)}. If you would like to use "
            "causal attention with non-square masks, please see CausalAttnMask."
        )
    yield from _dtypes(call, *_LOW_PRECISION)
    if _is_strided_nested(call) and query.size(-1) % 8:
        yield f"For NestedTensor inputs, {same} a multiple of 8. {_head_sizes(call)}"
    yield from _dense(call)
    yield from _grid(call, "Flash attention")


def _is_aligned(tensor: Tensor, elements: int) -> bool:
    steps = [tensor.stride(dim) for dim in range(3) if tensor.size(dim) > 1]
    return tensor.numel() == 0 or not any(n % elements for n in (tensor.storage_offset(), *steps))


def _efficient(call: SDPAParams) -> Iterator[str]:
    yield from _common(call, "Memory Efficient", cuda.mem_efficient_sdp_enabled())
    alignment = 8 if call.query.dtype in _LOW_PRECISION else 4
    sizes = [each.size(-1) for each in _inputs(call)]
    if sizes[0] != sizes[1] or any(size == 0 or size % alignment for size in sizes):
        yield (
            "Mem efficient attention requires last dimension of inputs to be divisible by "
            f"{alignment}. {_head_sizes(call)}"
        )
    if IS_RECENT and _is_dense(call) and not all(_is_aligned(x, alignment) for x in _inputs(call)):
        yield (
            "Mem efficient attention on sm80 or newer requires q, k, and v storage offsets and "
            "strides * element_size to be aligned to 16 bytes."
        )
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in _inputs(call))
    if trains and _is_strided_nested(call):
        yield "Memory efficient attention currently doesn't support training with NT inputs."
    yield from _dense(call, grouped=IS_RECENT, any_stride=False)
    yield from _dtypes(call, torch.half, torch.float, torch.bfloat16)


def _cudnn(call: SDPAParams) -> Iterator[str]:
    yield from _common(call, "cuDNN", cuda.cudnn_sdp_enabled())
    query, key, value = _inputs(call)
    if _is_strided_nested(call):
        yield "Experimental cuDNN SDPA nested tensor support is not enabled."
    if torch.get_deterministic_debug_mode() == 2:
        yield "cuDNN SDPA is not deterministic."
    yield from _dtypes(call, *_LOW_PRECISION)
    if (mask := call.attn_mask) is not None:
        if mask.requires_grad:
            yield "cuDNN SDPA does not support an attn_mask that requires grad."
        scores = (*query.shape[:3], key.size(2))[-mask.dim() :]
        if mask.dim() not in (2, 4) or any(
            size not in (1, full) for size, full in zip(mask.shape, scores, strict=True)
        ):
            yield (
                "Please use the following attn mask shapes: 2d - ({Q_seq_len, 1}  x {KV_seq_len, "
                "1}); 4d - ({Batch, 1} x {Num_heads, 1} x {Q_seq_len, 1}  x {KV_seq_len, 1})"
            )
    if IS_RECENT and call.dropout * 16 % 1:
        yield "cuDNN dropout probability resolution is limited to 1/16."
    if not _is_dense(call):
        return
    yield from _dense(call, equal_groups=False)
    yield from _grid(call, "cuDNN SDPA")
    if query.size(3) > 128 or value.size(3) > 128:
        yield "head_dim should be no more than 128"
    if query.size(3) % 8 or value.size(3) % 8:
        yield "head_dim should be a multiple of 8"
    if key.size(2) == 1:
        yield "cudnn SDPA does not support key/value sequence length 1."
    if call.dropout and query.size(2) == 1:
        yield "cudnn SDPA does not support query sequence length 1 with dropout."


# In the order of CUDA's warnings: the title there, the name in `torch._C`, and the conditions.
_FUSED = {
    SDPBackend.EFFICIENT_ATTENTION.value: ("Memory efficient", "mem_efficient", _efficient),
    SDPBackend.FLASH_ATTENTION.value: ("Flash attention", "flash", _flash),
    SDPBackend.CUDNN_ATTENTION.value: ("cuDNN attention", "cudnn", _cudnn),
}


def _batched(call: SDPAParams) -> SDPAParams:
    if not (IS_RECENT and _is_dense(call) and all(each.dim() == 3 for each in _inputs(call))):
        return call
    query, key, value = (each[None] for each in _inputs(call))
    mask = None if call.attn_mask is None else call.attn_mask[(None,) * (4 - call.attn_mask.dim())]
    return SDPAParams(query, key, value, mask, call.dropout, call.is_causal, call.enable_gqa)


def _can_use(reasons: Callable[[SDPAParams], Iterator[str]], call: SDPAParams, debug: bool) -> bool:
    reason = next(reasons(_batched(call)), None)
    if debug and reason is not None:
        warnings.warn(reason, stacklevel=3)
    return reason is None


@rule("_fused_sdp_choice")
def _choose(
    op: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> int:
    fused = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    if not (any(fused) or cuda.math_sdp_enabled()):
        raise RuntimeError(
            "No viable backend for scaled_dot_product_attention was found. This is likely due to "
            "turning off both the math kernel and the fused kernels."
        )
    call = SDPAParams(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    for backend in torch._C._get_sdp_priority_order():
        if backend in _FUSED and _can_use(_FUSED[backend][2], call, False):
            return backend
        if backend == SDPBackend.MATH.value and cuda.math_sdp_enabled():
            return backend
        if backend == SDPBackend.OVERRIDEABLE.value and torch._C._get_overrideable_sdp_enabled():
            raise RuntimeError("Invalid backend")
    for title, _, reasons in _FUSED.values():
        warnings.warn(f"{title} kernel not used because:", stacklevel=2)
        _can_use(reasons, call, True)
    raise RuntimeError("No available kernel. Aborting execution.")


def install() -> None:
    # The fake tensors of torch.compile never reach a rule, but they do pass through autograd.
    op = torch.ops.aten._fused_sdp_choice.default
    _library.impl(op, _compat.never_traced(functools.partial(_choose, op)), "AutogradPrivateUse1")
    # PyTorch gets these answers too, so that causal biases and jagged tensors take CUDA's paths.
    for _, name, reasons in _FUSED.values():
        setattr(torch._C, f"_can_use_{name}_attention", functools.partial(_can_use, reasons))
    wrap("_is_flash_attention_available", lambda _: lambda: True, torch._C)
