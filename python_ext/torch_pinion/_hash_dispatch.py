"""What ATen's operators do to a `HashTensor`, below autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from . import _compat

if TYPE_CHECKING:
    from ._hash_tensor import HashTensor

aten = torch.ops.aten


def _alias(op: Any, tensor: HashTensor) -> HashTensor:
    # PyTorch requires a view to be an inference tensor exactly if its base is.
    with torch.inference_mode(tensor.is_inference()):
        value = None if tensor._value is None else op(tensor._value)
        return tensor._make(tensor._map, value, tensor.dtype)


def _copy(op: Any, tensor: HashTensor, **options: Any) -> HashTensor:
    if tensor._value is None:
        value, like = None, op(torch.empty(0, dtype=tensor.dtype, device=tensor.device), **options)
    else:
        value = like = op(tensor._value, **options)
    table = tensor._map._copy_to(like.device, options.get("non_blocking", False))
    return tensor._make(table, value, like.dtype)


def _pin_memory(op: Any, tensor: HashTensor, device: Any = None) -> HashTensor:
    value = None if tensor._value is None else tensor._value.pin_memory()
    return tensor._make(tensor._map.pin_memory(), value, tensor.dtype)


def _is_pinned(op: Any, tensor: HashTensor, device: Any = None) -> bool:
    return all(part.is_pinned() for part in tensor._parts())


def _record_stream(op: Any, tensor: HashTensor, stream: Any) -> None:
    for part in tensor._parts():
        part.record_stream(stream)


def _detach_in_place(op: Any, tensor: HashTensor) -> HashTensor:
    return tensor  # autograd has seen to the wrapper, and it never follows the values


_WITH_TABLE: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _alias,
    aten.detach.default: _alias,
    aten.detach_.default: _detach_in_place,
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    aten._pin_memory.default: _pin_memory,
    aten.is_pinned.default: _is_pinned,
    aten.record_stream.default: _record_stream,
}

# Built on the operators above. They arrive whole only in inference mode.
_COMPOSITE = {aten.to, aten.pin_memory, aten.contiguous}


def _require_same_keys(target: HashTensor, source: HashTensor) -> None:
    rows = target._map.find(source._map._keys.cpu()).cpu()
    if not rows.equal(torch.arange(len(target._map), device="cpu")):
        raise ValueError(
            "copy_ goes by position, but the two HashTensors differ in their keys or their order; "
            "assign by key with `target[source.keys()] = source`"
        )


def dispatch(cls: type[HashTensor], op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (with_table := _WITH_TABLE.get(op)) is not None:
        return with_table(op, *args, **kwargs)
    if op.overloadpacket in _COMPOSITE:
        return _compat.decompose(op, args, kwargs)

    written = [t for t in _compat.written_arguments(op, args, kwargs) if isinstance(t, cls)]
    for tensor in written:
        if tensor._value is None:
            raise RuntimeError(f"{op}: a HashTensor without values cannot be written to")
    if written and (torch.Tag.inplace_view in op.tags or _compat.has_out_arguments(op)):
        raise RuntimeError(
            f"{op} could change the shape of a HashTensor, which its keys fix; use as_tensor()"
        )
    if op is aten.copy_.default and written and isinstance(args[1], cls):
        _require_same_keys(args[0], args[1])

    args, kwargs = _compat.replace_tensors(cls, cls._plain, (args, kwargs))
    result = op(*args, **kwargs)
    # Below autograd nothing tells those who saved the values themselves that they changed.
    for tensor in written:
        torch.autograd.graph.increment_version(tensor._plain())
    return result
