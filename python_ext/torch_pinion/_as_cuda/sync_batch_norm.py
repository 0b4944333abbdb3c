"""The operators of `nn.SyncBatchNorm`, which only CUDA has. As there, the statistics of a half
input are in float32."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .rules import rule


def _operator(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the function the operator of its name. PyTorch's `out` overloads copy its results."""
    rule(f"{function.__name__}.default")(lambda _, *args: function(*args))
    return function


def _precise(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        raise NotImplementedError(f'"batch_norm" not implemented for {tensor.dtype}')
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _all_but_channels(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.dim() - 2))


@_operator
def batch_norm_stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_precise(input), _all_but_channels(input), correction=0)
    invstd = (variance + eps).rsqrt()
    return mean, invstd if eps else invstd.masked_fill(variance == 0, 0)


@_operator
def batch_norm_gather_stats_with_counts(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """`mean` and `invstd` have a row for each rank."""
    mean, counts = _precise(mean), _precise(counts).reshape(-1, 1)
    total = counts.sum()
    joint_mean = ((mean * counts).sum(0) / total).to(mean.dtype)
    variances = _precise(invstd).pow(-2) - eps
    squares = ((variances + (mean - joint_mean).square()) * counts).sum(0).to(mean.dtype)
    for running, new in ((running_mean, joint_mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.copy_((1 - momentum) * _precise(running) + momentum * new)
    return joint_mean, (squares / total + eps).rsqrt()


@_operator
def batch_norm_gather_stats(input: Tensor, mean: Tensor, *others: Any) -> Any:
    *same, count = others
    counts = _precise(mean).new_full(mean.shape[:1], count)
    return batch_norm_gather_stats_with_counts(input, mean, *same, counts)


# CUDA has a kernel for this `out` overload, where the others have PyTorch's generated one.
@rule("batch_norm_elemt")
def _batch_norm_elemt(
    _: Any,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    eps: float,
    out: Tensor | None = None,
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    result = (_precise(input) - _per_channel(mean, input)) * _per_channel(scale, input)
    if bias is not None:
        result += _per_channel(bias, input)
    return (torch.empty_like(input) if out is None else out.resize_(input.shape)).copy_(result)


@_operator
def batch_norm_backward_reduce(
    grad: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    for_input: bool,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor | None, ...]:
    grad, dims = _precise(grad), _all_but_channels(input)
    sum_dy = grad.sum(dims)
    sum_dy_xmu = (grad * (input - _per_channel(mean, input))).sum(dims)
    dtype = (mean if weight is None else weight).dtype
    return (
        sum_dy if for_input else None,
        sum_dy_xmu if for_input else None,
        (sum_dy_xmu * invstd).to(dtype) if for_weight else None,
        sum_dy.to(dtype, copy=True) if for_bias else None,
    )


@_operator
def batch_norm_backward_elemt(
    grad: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    each, total = functools.partial(_per_channel, like=input), counts.sum()
    projection = (input - each(mean)) * each(invstd.square() * sum_dy_xmu / total)
    scale = invstd if weight is None else invstd * weight
    result = (_precise(grad) - each(sum_dy / total) - projection) * each(scale)
    return torch.empty_like(input).copy_(result)
