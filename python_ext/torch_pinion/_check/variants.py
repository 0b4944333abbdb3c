"""Changes a call as PyTorch's small samples do not: in its sizes, its values and its options."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._compat import op_db
from .calls import Call, Inputs, base_name
from .copies import tensors_in

INDEX_NAMES = ("index", "indices", "target")
# Odd sizes past a work-group. The first that keeps each tensor within the limit is used.
LARGE_SIZES = (4099, 263, 37)
MAX_ELEMENTS = 1 << 17
# Arguments that repeat a tensor's size.
SIZE_NAMES = ("normalized_shape", "N", "C")
WORDS = {"approximate": ("none", "tanh"), "rounding_mode": (None, "floor", "trunc")}

Change = tuple[str, Inputs]


def of(call: Call) -> Iterator[Call]:
    """The variants that the CPU accepts."""
    inputs = op_db.defaults(op_db.operator(call.name)) | call.inputs
    for vary in (_larger, _with_large_values, _with_other_options, _with_fewer_gradients):
        for change, changed in vary(call.name, inputs):
            variant = dataclasses.replace(call, inputs=inputs | changed, change=f", {change}")
            if _is_valid(variant):
                yield variant


def _is_valid(call: Call) -> bool:
    """The CPU's kernels of batch norm and attention trust their callers, and would crash."""
    inputs = call.inputs
    if "batch_norm" in call.name:
        missing = [inputs.get(name) is None for name in ("running_mean", "running_var")]
        if any(missing) and not (all(missing) and inputs.get("training")):
            return False
    if "attention" in call.name and inputs["query"].size(1) % inputs["key"].size(1):
        return False
    try:
        call.run()
    except Exception:
        return False
    return True


def _each_tensor(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    def changed(tensor: Tensor) -> Tensor:
        return change(tensor.detach()).requires_grad_(tensor.requires_grad)

    return _compat.replace_tensors(Tensor, changed, value)


def _overwrites(name: str) -> bool:
    """Whether the result depends on the order in which repeated indices are written."""
    stores = base_name(name).strip("_") in ("scatter", "index_copy", "index_put_impl", "put")
    return stores or "unpool" in name


def _resized(tensor: Tensor, old: int, new: int) -> Tensor:
    """With random values in the same range."""
    sizes = [new if size == old else size for size in tensor.shape]
    if old not in tensor.shape or tensor.numel() == 0:
        return tensor
    picks = [tensor.flatten()[torch.randint(tensor.numel(), sizes)] for _ in range(2)]
    if not tensor.is_floating_point():
        return picks[0]
    between = picks[0].lerp(picks[1], torch.rand(sizes, dtype=tensor.dtype))
    return between.where(between.isfinite(), picks[0])


def _largest_result(name: str, inputs: Inputs) -> int:
    """0 if the `meta` device cannot tell."""
    try:
        results = op_db.operator(name)(**_each_tensor(lambda x: x.to("meta"), inputs))
    except Exception:
        return 0
    return max((result.numel() for result in tensors_in(results)), default=0)


def _larger(name: str, inputs: Inputs) -> Iterator[Change]:
    shapes = [tensor.shape for tensor in tensors_in(inputs)]
    for old in sorted({size for shape in shapes for size in shape} - {0, 1}):
        for new in LARGE_SIZES:
            counts = [math.prod(new if size == old else size for size in each) for each in shapes]
            if old < new and max(counts) <= MAX_ELEMENTS:
                changed = _each_tensor(functools.partial(_resized, old=old, new=new), inputs)
                for key in changed.keys() & SIZE_NAMES:
                    sizes = torch.tensor(inputs[key])
                    changed[key] = sizes.masked_fill(sizes == old, new).tolist()
                if "HxW" in changed:
                    changed["HxW"] = math.prod(changed["input"].shape[2:])
                for key in changed.keys() & {"src", "source", "values"}:
                    if _overwrites(name):
                        changed[key] = _each_tensor(torch.ones_like, changed[key])
                if _largest_result(name, changed) > MAX_ELEMENTS:
                    continue
                yield f"with {new} for the size {old}", changed
                if changed.get("reduction"):
                    yield f"with {new} for the size {old}, unreduced", changed | {"reduction": 0}
                break


def _with_first(tensor: Tensor, value: float) -> Tensor:
    changed = tensor.clone(memory_format=torch.contiguous_format)
    changed.view(-1)[:1] = value
    return changed


def _with_large_values(name: str, inputs: Inputs) -> Iterator[Change]:
    changes: dict[str, Callable[[Tensor], Tensor]]
    for key, value in inputs.items():
        tensors = tensors_in(value)
        if tensors and all(tensor.is_floating_point() for tensor in tensors):
            changes = {"times 100": lambda x: x * 100, "plus 1000": lambda x: x + 1000}
            # The CPU's Adam and attention may drop NaN, and its convolution may skip the padding.
            if not re.search("adam|attention|conv.* weight", f"{name} {key}"):
                changes["with a NaN"] = lambda x: _with_first(x, math.nan)
            if "softmax" in name:
                changes["with a masked element"] = lambda x: _with_first(x, -math.inf)
        elif key not in INDEX_NAMES and {t.dtype for t in tensors} == {torch.int64}:
            # Such numbers would be a result's size, or a polynomial's degree.
            tags = op_db.operator(name).tags
            is_counted = torch.Tag.dynamic_output_shape in tags or "special_" in name
            changes = {} if is_counted else {"past 32 bits": lambda x: x * ((1 << 33) + 1)}
        else:
            continue
        for change, apply in changes.items():
            yield f"with {key} {change}", {key: _each_tensor(apply, value)}
    if inputs.keys() >= {"alpha", "beta"} and inputs["self"].is_floating_point():
        unread = _each_tensor(lambda x: x * math.nan, inputs["self"])
        yield "with NaN in self, which is not to be read", {"self": unread, "beta": 0}


def _other_values(key: str, kind: str, inputs: Inputs) -> list[Any]:
    value = inputs[key]
    others: list[Any] = [None] if kind.startswith("Optional") else []
    kind = kind.removeprefix("Optional[").removesuffix("]" * kind.startswith("Optional"))
    if key in WORDS:
        return list(WORDS[key])
    if key in ("ignore_index", "padding_idx"):
        indices = tensors_in([inputs.get(name) for name in INDEX_NAMES])
        return [int(index) for tensor in indices for index in tensor.flatten()[:1]]
    if key in (*SIZE_NAMES, "HxW", "dropout_p"):
        return []
    if key == "scale" and "query" in inputs:  # 0 would multiply the CPU's masked scores
        return [None, 0.25]
    if kind == "bool":
        others += [False, True]
    elif kind in ("float", "number"):
        others += [0, 1, 2, 0.5, -3] if kind == "number" else [0.0, 0.25, 0.75]
    elif kind == "int":
        others += {"dim": [0, 1, 2, -1], "reduction": [0, 1, 2]}.get(key, [(value or 0) + 1])
    elif kind == "List[int]" and isinstance(value, list):
        others += [[*value[:i], value[i] + 1, *value[i + 1 :]] for i in range(len(value))]
    return others


def _with_other_options(name: str, inputs: Inputs) -> Iterator[Change]:
    for key, kind in op_db.argument_types(op_db.operator(name)).items():
        for other in _other_values(key, kind, inputs):
            if type(other) is not type(inputs[key]) or other != inputs[key]:
                yield f"with another {key}", {key: other}


def _with_fewer_gradients(name: str, inputs: Inputs) -> Iterator[Change]:
    learned = [key for key, value in inputs.items() if getattr(value, "requires_grad", False)]
    for key in learned if len(learned) > 1 else []:
        yield f"with no gradient for {key}", {key: inputs[key].detach()}
