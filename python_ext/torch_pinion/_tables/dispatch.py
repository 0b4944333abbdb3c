"""What ATen's operators do to a `Wrapper`, below autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .. import _C, _compat
from .quantized import EXPANDED_DTYPES, read_only_error
from .values import check_positions
from .writes import count_write

aten = torch.ops.aten


def _alias(op: Any, tensor: Any) -> Any:
    # PyTorch requires a view to be an inference tensor exactly if its base is.
    with torch.inference_mode(tensor.is_inference()):
        values = None if tensor._stored is None else op(tensor._stored)
        return tensor._remake(tensor._table, values, tensor.dtype)


def _copy_without_values(tensor: Any, like: Any, non_blocking: bool) -> Any:
    """Copies quantised rows, if any. A new dtype changes only what lookups return."""
    if tensor._stored is None:
        if like.dtype != tensor.dtype:
            check_positions(len(tensor), like.dtype)
        return None
    if like.dtype not in EXPANDED_DTYPES:
        raise TypeError(
            f"a quantised HashTensor gives float32, float16 or bfloat16, not {like.dtype}; "
            "convert the results of its lookups"
        )
    return torch.ops.pinion.hash_copy(tensor._stored, like.device, non_blocking)


def _copy(op: Any, tensor: Any, **options: Any) -> Any:
    if tensor._stored is None or tensor._bits:
        like = op(tensor._lines.new_empty(0, dtype=tensor.dtype), **options)
        values = _copy_without_values(tensor, like, options.get("non_blocking", False))
    else:
        values = like = op(tensor._stored, **options)
    table = tensor._table.copy_to(like.device, options.get("non_blocking", False))
    return tensor._remake(table, values, like.dtype)


def _pin_memory(op: Any, tensor: Any, device: Any = None) -> Any:
    values = None if tensor._stored is None else tensor._stored.pin_memory()
    return tensor._remake(tensor._table.transform(torch.Tensor.pin_memory), values, tensor.dtype)


def _is_pinned(op: Any, tensor: Any, device: Any = None) -> bool:
    return all(part.is_pinned() for part in tensor._parts())


def _record_stream(op: Any, tensor: Any, stream: Any) -> None:
    for part in tensor._parts():
        part.record_stream(stream)


def _detach_in_place(op: Any, tensor: Any) -> Any:
    return tensor  # autograd has detached the wrapper, and never tracks the inner values


_WITH_TABLE: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _alias,
    aten.detach.default: _alias,
    aten.detach_.default: _detach_in_place,
    aten.clone.default: _copy,
    _compat.TO_COPY: _copy,
    _compat.PIN_MEMORY: _pin_memory,
    aten.is_pinned.default: _is_pinned,
    aten.record_stream.default: _record_stream,
}

# Composites of the operators above. They arrive undecomposed only in inference mode.
_COMPOSITE = {aten.to, aten.pin_memory, aten.contiguous}


def dispatch(cls: Any, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (with_table := _WITH_TABLE.get(op)) is not None:
        _C.check_mapped(parts := args[0]._parts())
        result = with_table(op, *args, **kwargs)
        _C.check_mapped(parts)
        return result
    if op.overloadpacket in _COMPOSITE:
        return _compat.decompose(op, args, kwargs)

    written = [t for t in _compat.written_arguments(op, args, kwargs) if isinstance(t, cls)]
    for tensor in written:
        if tensor._bits:
            raise read_only_error(op)
        if tensor._stored is None:
            raise RuntimeError(f"{op}: a HashTensor without values cannot be written to")
    if written and (torch.Tag.inplace_view in op.tags or _compat.has_out_arguments(op)):
        raise RuntimeError(
            f"{op} could change the shape of a HashTensor, which its keys fix; use as_tensor()"
        )

    values: list[torch.Tensor] = []

    def unwrap(tensor: Any) -> torch.Tensor:
        values.append(tensor._plain())
        return values[-1]

    args, kwargs = _compat.replace_tensors(cls, unwrap, (args, kwargs))
    result = op(*args, **kwargs)
    _C.check_mapped(values)
    for tensor in written:
        count_write(tensor._stored)
    return result
