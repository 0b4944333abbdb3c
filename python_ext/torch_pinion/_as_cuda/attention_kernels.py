"""The attention operators that only CUDA has, all from one implementation in float32."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any, NoReturn

import torch
from torch import Tensor

from .attention_choice import IS_RECENT
from .names import refuse
from .rules import rule

# The operators have several names for one argument.
_SYNONYMS = {
    "attn_bias": "bias",
    "cu_seqlens_k": "cum_seq_k",
    "cu_seqlens_q": "cum_seq_q",
    "grad_out_": "grad_out",
    "max_seqlen_k": "max_k",
    "max_seqlen_q": "max_q",
    "philox_seed": "rng_state",
    "seqlen_k": "seqused_k",
}

# The seed alone decides the dropout here, and the splits only share out a GPU's work.
_WITHOUT_EFFECT = {"philox_offset", "unused", "num_splits", "num_splits_key"}

_TOP_LEFT, _BOTTOM_RIGHT = 1, 2  # values of custom_mask_type


def _check(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _refuse(op: Any, what: str) -> NoReturn:
    refuse(f"{op.name()} with {what}")


@dataclass
class _Call:
    """The arguments of any of the operators, under the names in their schemas."""

    op: Any
    query: Tensor
    key: Tensor
    value: Tensor
    dropout_p: float
    scale: float | None
    bias: Tensor | None = None
    is_causal: bool = False
    custom_mask_type: int = 0
    window_size: int | None = None
    window_size_left: int | None = None
    window_size_right: int | None = None
    cum_seq_q: Tensor | None = None
    cum_seq_k: Tensor | None = None
    seqused_k: Tensor | None = None
    max_q: int | None = None
    max_k: int | None = None
    compute_log_sumexp: bool = True
    # Only a backward operator has the rest.
    grad_out: Any = None
    out: Any = None
    logsumexp: Any = None
    rng_state: Any = None
    grad_logsumexp: Tensor | None = None
    bias_requires_grad: bool = False
    grad_input_mask: list[bool] = field(default_factory=lambda: [True, True, True, False])

    @property
    def has_heads_first(self) -> bool:
        return "_scaled_dot_product" in self.op.name() or "cudnn" in self.op.name()

    def by_head(self, tensor: Tensor) -> Tensor:
        """A view as (batch, heads, length, size). Packed sequences are a batch of one."""
        if tensor.dim() == 3:
            tensor = tensor[None]
        return tensor if self.has_heads_first else tensor.transpose(1, 2)

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.by_head(self.query), self.by_head(self.key), self.by_head(self.value)

    def sequences(self) -> list[tuple[slice, slice]]:
        """Where the queries and the keys of each sequence are."""
        if self.cum_seq_q is None or self.cum_seq_k is None:
            if self.seqused_k is not None:
                _refuse(self.op, "lengths of keys but no cumulative lengths")
            return [(slice(None), slice(None))]
        rows = list(itertools.pairwise(self.cum_seq_q.tolist()))
        columns = list(itertools.pairwise(self.cum_seq_k.tolist()))
        if self.seqused_k is not None:
            used = zip(columns, self.seqused_k.tolist(), strict=True)
            columns = [(start, start + length) for (start, _), length in used]
        # A GPU checks neither of these, and computes garbage.
        for spans, tensor in zip((rows, columns), self.inputs(), strict=False):
            if not all(0 <= start <= stop <= tensor.size(2) for start, stop in spans):
                _refuse(self.op, "cumulative lengths that decrease or exceed the tensor")
        if any(stop - start > (self.max_q or 0) for start, stop in rows):
            _refuse(self.op, "a sequence that is longer than the stated maximum")
        return [(slice(*row), slice(*column)) for row, column in zip(rows, columns, strict=True)]


class _Attention:
    """Query i sees the keys from i - left to i + right, where None means no limit.

    With `from_end`, positions are aligned at the ends of the two sequences, not at their starts.
    """

    def __init__(self, call: _Call, left: int | None, right: int | None, from_end: bool) -> None:
        self.call, self.left, self.right, self.from_end = call, left, right, from_end
        self.sequences = call.sequences()
        query, key, value = call.inputs()
        self.query = query.float()
        self.key, self.value = (
            each.float().repeat_interleave(query.size(1) // each.size(1), 1)
            for each in (key, value)
        )
        self.scale = query.size(3) ** -0.5 if call.scale is None else call.scale
        self.seed = 0
        if call.dropout_p and call.rng_state is not None:
            self.seed = int(call.rng_state.view(torch.long).flatten()[0])
        elif call.dropout_p:
            self.seed = int(torch.randint(1 << 62, (), device=query.device))

    def _blocks(self) -> Iterator[tuple[Any, Any, Tensor, Tensor | float]]:
        """For each sequence: the indices of its queries and keys, its scores and its dropout."""
        generator, drop = torch.Generator().manual_seed(self.seed), self.call.dropout_p
        for spans in self.sequences:
            rows, columns = ((slice(None), slice(None), span) for span in spans)
            scores = self.query[rows] @ self.key[columns].mT * self.scale
            if self.call.bias is not None:
                scores += self.call.bias
            shift = scores.size(3) - scores.size(2) if self.from_end else 0
            visible = scores.new_ones(scores.shape[2:], dtype=torch.bool)
            if self.left is not None:
                visible = visible.triu(shift - self.left)
            if self.right is not None:
                visible = visible.tril(shift + self.right)
            kept: Tensor | float = 1.0
            if drop:
                draws = torch.rand(scores.shape, generator=generator, device="cpu")
                kept = (draws >= drop).to(scores) / (1 - drop if drop < 1 else 1)
            yield rows, columns, scores.where(visible, -math.inf), kept

    def forward(self, unseen: float) -> tuple[Tensor, Tensor]:
        """The output and the logsumexp, which is `unseen` for a query that sees no key."""
        call = self.call
        shape = *call.query.shape[:-1], call.value.size(-1)
        if "efficient" not in call.op.name() and shape == call.query.shape:
            out = torch.zeros_like(call.query)
        elif call.has_heads_first:
            out = call.query.new_zeros(shape[0], shape[2], shape[1], shape[3]).transpose(1, 2)
        else:
            out = call.query.new_zeros(shape)
        logsumexp = self.query.new_full(self.query.shape[:3], -math.inf)
        for rows, columns, scores, kept in self._blocks():
            logsumexp[rows] = scores.logsumexp(3)
            weights = _softmax(scores, logsumexp[rows])
            call.by_head(out)[rows] = weights * kept @ self.value[columns]
        return out, logsumexp.masked_fill_(logsumexp.isneginf(), unseen)

    def backward(self, logsumexp: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The gradients of the query, key, value and bias.

        The caller's output and logsumexp are used as given: ring attention passes those of the
        whole sequence with only a part of the keys.
        """
        call = self.call
        grad_out = call.by_head(call.grad_out).float()
        mean = (grad_out * call.by_head(call.out)).sum(3, keepdim=True)
        if call.grad_logsumexp is not None:
            mean -= call.grad_logsumexp.reshape(mean.shape)
        logsumexp = logsumexp.reshape(mean.shape[:3])
        grads = [torch.zeros_like(each) for each in (self.query, self.key, self.value)]
        grad_bias = None
        for rows, columns, scores, kept in self._blocks():
            weights = _softmax(scores, logsumexp[rows])
            grad_scores = weights * (grad_out[rows] @ self.value[columns].mT * kept - mean[rows])
            grads[0][rows] = grad_scores @ self.key[columns] * self.scale
            grads[1][columns] = grad_scores.mT @ self.query[rows] * self.scale
            grads[2][columns] = (weights * kept).mT @ grad_out[rows]
            if call.bias is not None and (call.bias_requires_grad or call.grad_input_mask[3]):
                grad_bias = grad_scores.to(call.bias.dtype)
        query, key, value = (torch.empty_like(each) for each in (call.query, call.key, call.value))
        for result, grad in zip(map(call.by_head, (query, key, value)), grads, strict=True):
            result.copy_(grad.unflatten(1, (result.size(1), -1)).sum(2))
        return query, key, value, grad_bias


def _softmax(scores: Tensor, logsumexp: Tensor) -> Tensor:
    return (scores - logsumexp.masked_fill(logsumexp.isneginf(), 0)[..., None]).exp()


def _kernel(*names: str) -> Callable[[Callable[[_Call], Any]], None]:
    """Declares one kernel for the forward and the backward operators of a back end."""
    known = {each.name for each in fields(_Call)}

    def declare(kernel: Callable[[_Call], Any]) -> None:
        @rule(*(f"{name}.default" for name in names))
        def run(op: Any, *args: Any, **kwargs: Any) -> Any:
            given = dict(zip((each.name for each in op._schema.arguments), args, strict=False))
            arguments = {}
            for name, value in (given | kwargs).items():
                if (usual := _SYNONYMS.get(name, name)) in known:
                    arguments[usual] = value
                elif name not in _WITHOUT_EFFECT and value is not None and value is not False:
                    _refuse(op, name)
            return kernel(_Call(op, **arguments))

    return declare


def _check_inputs(call: _Call, dims: int) -> None:
    tensors = call.query, call.key, call.value
    lengths = [each for each in (call.cum_seq_q, call.cum_seq_k) if each is not None]
    _check(len(lengths) != 1, "cu_seqlens_q and cu_seqlens_k must be both set or both not set")
    for side, each in zip("qk", lengths, strict=False):
        _check(each.dtype == torch.int32, f"cu_seqlens_{side} must have dtype int32")
        _check(each.shape == lengths[0].shape, "cu_seqlens_k must have the shape of cu_seqlens_q")
    devices = {x.device for x in (*tensors, *lengths, call.bias, call.seqused_k) if x is not None}
    _check(len(devices) == 1, "All tensors must be on the same CUDA device")
    for name, each in zip(("query", "key", "value"), tensors, strict=True):
        _check(each.dtype == call.query.dtype, f"query and {name} must have the same dtype")
        _check(each.dim() == dims, f"{name} must have {dims} dimensions")
        _check(each.stride(-1) == 1, "Input tensor must have contiguous last dimension")
    query, key, value = call.inputs()
    _check(
        query.size(0) == key.size(0) == value.size(0)
        and query.size(3) == key.size(3)
        and key.size(2) == value.size(2),
        "The shapes of query, key and value do not match",
    )
    _check(
        all(each.size(1) > 0 and query.size(1) % each.size(1) == 0 for each in (key, value)),
        "Number of heads in key/value must divide number of heads in query",
    )


@_kernel(
    "_flash_attention_forward",
    "_flash_attention_backward",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_backward",
)
def _flash(call: _Call) -> tuple[Any, ...]:
    query, size, is_packed = call.query, call.query.size(-1), call.cum_seq_q is not None
    _check(
        query.dtype in (torch.half, torch.bfloat16),
        "FlashAttention only support fp16 and bf16 data type",
    )
    _check_inputs(call, 3 if is_packed else 4)
    _check(size % 8 == 0, "head_size must be a multiple of 8, this is ensured by padding!")
    _check(size <= 256, "FlashAttention forward only supports head dimension at most 256")
    _check(call.key.shape == call.value.shape, "v must have the shape of k")
    left, right = (
        None if each is None or each < 0 else each
        for each in (call.window_size_left, call.window_size_right)
    )
    attention = _Attention(call, left, 0 if call.is_causal else right, from_end=True)
    if call.grad_out is not None:
        return attention.backward(call.logsumexp)[:3]
    out, logsumexp = attention.forward(math.inf)
    state = query.new_full((2,), attention.seed, dtype=torch.long).view(torch.uint64)
    rest = state, state.new_empty(()), query.new_empty(0)
    if call.has_heads_first:
        return out, logsumexp, None, None, query.size(2), call.key.size(2), *rest
    return out, logsumexp[0] if is_packed else logsumexp, *rest


def _check_bias(call: _Call, bias: Tensor) -> None:
    query, key, _ = call.inputs()
    if call.cum_seq_q is not None:
        _refuse(call.op, "both a bias and cumulative lengths")
    _check(bias.dtype == query.dtype, "invalid dtype for bias - should match query's dtype")
    _check(bias.dim() == 4, "Bias expected in BMHK format")
    _check(bias.shape == (*query.shape[:3], key.size(2)), "attn_bias: wrong shape")
    _check(bias.stride(3) == 1, "attn_bias: wrong alignment (last dimension must be contiguous)")
    for dim, name in enumerate("BHM"):
        _check(
            bias.size(dim) <= 1 or bias.stride(dim) * bias.itemsize % 16 == 0,
            f"attn_bias is not correctly aligned (stride{name})",
        )


@_kernel(
    "_efficient_attention_forward",
    "_efficient_attention_backward",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_efficient_attention_backward",
)
def _efficient(call: _Call) -> tuple[Any, ...]:
    _check_inputs(call, 4)
    query, key, value = call.inputs()
    is_packed = call.cum_seq_q is not None
    _check(not is_packed or query.size(0) == 1, "cu_seqlen only supports batch_size=1")
    _check(
        key.size(1) == value.size(1) and (IS_RECENT or query.size(1) == key.size(1)),
        "query, key and value must have the same number of heads",
    )
    _check(
        query.dtype in (torch.half, torch.bfloat16, torch.float)
        and all(each.size(3) * each.itemsize % 16 == 0 for each in (query, value)),
        "cutlassF: no kernel found to launch!",
    )
    if call.bias is not None:
        _check_bias(call, call.bias)
    mask = _TOP_LEFT if call.is_causal else call.custom_mask_type
    _check(mask in (0, _TOP_LEFT, _BOTTOM_RIGHT), "invalid value for `custom_mask_type`")
    if call.window_size and (call.window_size < 0 or not mask):
        _refuse(call.op, "a window that is negative or not causal")
    left = call.window_size - 1 if call.window_size else None
    attention = _Attention(call, left, 0 if mask else None, from_end=mask == _BOTTOM_RIGHT)

    # CUDA's logsumexp has a batch entry for each sequence, padded to a multiple of 32 queries.
    max_q = (call.max_q or 0) if is_packed else query.size(2)
    spans = [range(query.size(2))[rows] for rows, _ in attention.sequences]
    if call.grad_out is not None:
        _check(call.logsumexp.size(2) >= max_q, "The forward call must set compute_log_sumexp")
        logsumexp = call.logsumexp.new_zeros(query.shape[:3])
        for span, part in zip(spans, call.logsumexp.tensor_split(len(spans)), strict=True):
            logsumexp[..., span.start : span.stop] = part[..., : len(span)]
        return attention.backward(logsumexp)
    out, logsumexp = attention.forward(0.0)
    width = math.ceil(max_q / 32) * 32 if call.compute_log_sumexp else 0
    padded = logsumexp.new_full((len(spans) * query.size(0), query.size(1), width), math.inf)
    if width:
        for span, part in zip(spans, padded.tensor_split(len(spans)), strict=True):
            part[..., : len(span)] = logsumexp[..., span.start : span.stop]
    seed, offset = (torch.tensor(each, device="cpu") for each in (attention.seed, 0))
    lengths = () if call.has_heads_first else (max_q, call.max_k or key.size(2))
    return out, padded, seed, offset, *lengths


@_kernel(
    "_cudnn_attention_forward",
    "_cudnn_attention_backward",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_cudnn_attention_backward",
)
def _cudnn(call: _Call) -> tuple[Any, ...]:
    if call.cum_seq_q is not None:
        _refuse(call.op, "cumulative lengths")
    _check_inputs(call, 4)
    query, key, value = call.inputs()
    _check(
        query.dtype in (torch.half, torch.bfloat16),
        "cuDNN attention only supports float16 and bfloat16",
    )
    if any(each.size(3) % 8 or each.size(3) > 128 for each in (query, value)):
        _refuse(call.op, "a head size that is above 128 or not a multiple of 8")
    if call.bias is not None and (call.bias.dim() == 3 or not call.bias.is_floating_point()):
        _refuse(call.op, "a bias of 3 dimensions, or one that is not floating-point")
    attention = _Attention(call, None, 0 if call.is_causal else None, from_end=False)
    if call.grad_out is not None:
        _check(call.logsumexp is not None, "The forward call must set compute_log_sumexp")
        return attention.backward(call.logsumexp)[:3]
    out, logsumexp = attention.forward(-math.inf)
    seed, offset = (query.new_full((), each, dtype=torch.long) for each in (attention.seed, 0))
    statistics = logsumexp[..., None] if call.compute_log_sumexp else None
    return out, statistics, None, None, query.size(2), key.size(2), seed, offset, None


@_kernel(
    "_scaled_dot_product_fused_attention_overrideable",
    "_scaled_dot_product_fused_attention_overrideable_backward",
)
def _any_fused(call: _Call) -> tuple[Any, ...]:
    """For a call that a fused kernel takes on CUDA, but not on the CPU."""
    attention = _Attention(call, None, 0 if call.is_causal else None, from_end=False)
    if call.grad_out is not None:
        *gradients, bias = attention.backward(call.logsumexp)
        return *gradients, None if bias is None or call.bias is None else bias.sum_to_size(
            call.bias.shape
        )
    seed = call.query.new_full((), attention.seed, dtype=torch.long)
    lengths = call.query.size(2), call.key.size(2)
    return *attention.forward(-math.inf), None, None, *lengths, seed, seed.clone(), None


@rule(
    "_cudnn_attention_forward_no_dropout_inplace",
    "_flash_attention_forward_no_dropout_inplace",
    "_flash_attention_forward.quantized",
    "_scaled_dot_product_flash_attention.quantized",
)
def _unsupported(op: Any, *_: Any, **__: Any) -> NoReturn:
    _refuse(op, "any arguments")
