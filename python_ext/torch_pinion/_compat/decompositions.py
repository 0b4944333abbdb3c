"""PyTorch's own ways to make an operator of others, for a driver that has only the others."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from . import base_name, never_traced

# Those that do not act as the CPU's kernel does, by the reason.
_UNFIT = {
    "accepts an index that is out of range": (
        "index_add index_copy index_select max_unpool2d max_unpool3d"
    ),
    "treats NaN in another way": (
        "grid_sampler_2d logit_backward multi_margin_loss multilabel_margin_loss_forward"
    ),
    "takes time and memory that grow with the square of the length": "cumprod cumsum",
}
# The others compute in floating point, and would accept integers that the CPU's kernel refuses.
_FOR_ANY_DTYPE = {
    *("all", "aminmax", "any", "count_nonzero", "dot", "isnan", "roll", "rsub", "trace"),
    *("tril", "triu", "clamp", "clamp_max", "clamp_min"),
    *("logical_and", "logical_not", "logical_or", "logical_xor"),
}


@functools.cache
def _operators() -> dict[str, Any]:
    unfit = {name for names in _UNFIT.values() for name in names.split()}
    unfit |= set(torch._prims.__all__)  # the rule of a primitive only calls the operator again
    operators = {}
    for op in decomposition_table:
        if not isinstance(op, torch._ops.OpOverload):
            continue
        schema = op._schema
        if (
            op.namespace == "aten"
            and not schema.is_mutable
            and torch.Tag.nondeterministic_seeded not in op.tags
            and all(str(each.type) == "Tensor" and not each.alias_info for each in schema.returns)
            and any(str(each.type) == "Tensor" for each in schema.arguments)
            and base_name(op.name()) not in unfit
        ):
            operators[op.name()] = op
    return operators


def names() -> set[str]:
    return set(_operators())


def _suits(name: str, args: list[Any]) -> bool:
    """Whether the rule treats these arguments as the CPU's kernel does."""
    op, base = _operators()[name], base_name(name)
    tensors = [each for each in args if isinstance(each, Tensor)]
    if not tensors or not (tensors[0].is_floating_point() or base in _FOR_ANY_DTYPE):
        return False
    # Pinion has checked a norm's dtypes. Other rules would promote what the CPU refuses.
    dtypes = {each.dtype for each in tensors if each.is_floating_point()}
    if len(dtypes) > 1 and torch.Tag.pointwise not in op.tags and "_norm" not in base:
        return False
    if base == "binary_cross_entropy":
        return all(((each >= 0) & (each <= 1)).all() for each in tensors[:2])
    # The CPU ignores a fractional scale that gives the same or a double size.
    if "upsample" in base:
        scales = [each for each in args[2:] if not isinstance(each, bool)]
        sizes = zip(scales, tensors[0].shape[2:], args[1], strict=True)
        return all(scale is None or scale * old == new for scale, old, new in sizes)
    return True


@never_traced
def decompose(name: str, args: list[Any], kwargs: dict[str, Any]) -> Sequence[Tensor | None]:
    """Returns no results if the rule raises. The CPU's kernel then runs, or raises instead."""
    with torch._C.DisableTorchFunction():
        try:
            rule = decomposition_table[_operators()[name]]
            if name == "aten::native_group_norm_backward":  # PyTorch 2.11's rule views its inputs
                args = [each.contiguous() if isinstance(each, Tensor) else each for each in args]
            results = rule(*args, **kwargs) if _suits(name, args) else ()
        except Exception:
            return ()
    if results is NotImplemented:
        return ()
    return (results,) if isinstance(results, Tensor) else tuple(results)
