"""Makes the ranks decide alike where PyTorch looks at the gradients: to clip, or to skip a step."""

import functools
import struct
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor

from .. import _compat
from ..nn._sharing import shards, split_shard_of
from ._channel import Channel

_OVERFLOW, _NORM = -(2**40), -(2**41)  # calls


@functools.cache
def watch_gradients() -> None:
    from .._compat.distributed import after_unscaling, wrap_clipping

    after_unscaling(_share_overflow)
    wrap_clipping(_total_norm, _clip)


def _share_overflow(optimizer: torch.optim.Optimizer, flags: list[Tensor]) -> None:
    own = (split_shard_of(each) for group in optimizer.param_groups for each in group["params"])
    for channel in dict.fromkeys(shard._channel for shard in own if shard is not None):
        overflowed = any(bool(flag) for flag in flags)
        notes = channel.rows("cpu").gather_numbers(_OVERFLOW, (overflowed, 0, 0))
        for flag in flags if any(note[0] for note in notes) else ():
            flag.fill_(1)


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _entries(gradients: list[Tensor]) -> list[Tensor]:
    """An older PyTorch has no norm of a sparse tensor."""
    return [each.coalesce().values() if each.is_sparse else each for each in gradients]


@_compat.never_traced
def _total_norm(
    usual: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *others: Any,
    **options: Any,
) -> Tensor:
    """`get_total_norm`, for which a shard's gradient is all ranks' together."""
    tensors, order = _listed(tensors), float(norm_type)
    with _compat.without_torch_function():
        owners = {id(each.grad): split_shard_of(each) for each in list(shards)}
    sharded: dict[Channel, list[Tensor]] = {}
    replicated: list[Tensor] = []
    for tensor in tensors:
        shard = owners.get(id(tensor))
        (replicated if shard is None else sharded.setdefault(shard._channel, [])).append(tensor)
    replicated = _entries(replicated)  # a group's only shard is among them
    if not sharded:
        return usual(replicated, norm_type, error_if_nonfinite, *others, **options)

    norms = [norm for each in sharded.items() for norm in _norms_of_ranks(*each, order)]
    if replicated:
        norm: Any = usual(replicated, norm_type, False, *others, **options)
        norms.append(float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm))
    dtype = options.get("dtype") or functools.reduce(
        torch.promote_types, {each.dtype.to_real() for each in tensors}, torch.float32
    )
    whole = torch.tensor(norms or [0.0], dtype=torch.float64, device="cpu")
    total = torch.linalg.vector_norm(whole, order).to(tensors[0].device, dtype)
    if error_if_nonfinite and not total.isfinite():
        usual(total, norm_type, True)  # raises PyTorch's error
    return cast(Tensor, total)


def _norms_of_ranks(channel: Channel, gradients: list[Tensor], order: float) -> list[float]:
    """Leaves out the ranks that have no element. Every rank gets the same bits."""
    norms = [
        torch.linalg.vector_norm(each, order, dtype=torch.promote_types(each.dtype, torch.float32))
        for each in _entries(gradients)
        if each.numel() > 0
    ]
    norms = [each.to(norms[0].device) for each in norms]
    norm = float(torch.linalg.vector_norm(torch.stack(norms), order)) if norms else 0.0
    (bits,) = struct.unpack("q", struct.pack("d", norm))
    notes = channel.rows("cpu").gather_numbers(_NORM, (len(norms), bits, 0))
    return [struct.unpack("d", struct.pack("q", bits))[0] for count, bits, _ in notes if count]


@_compat.never_traced
def _clip(
    usual: Callable[..., None], parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any
) -> None:
    """`clip_grads_with_norm_`, which cannot take FSDP2's parameters and a shard in one list."""
    parameters = _listed(parameters)
    for are_shards in (False, True):
        usual([each for each in parameters if (each in shards) == are_shards], *args, **kwargs)
