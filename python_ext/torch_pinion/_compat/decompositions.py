"""PyTorch's own ways to make an operator of others, for a driver that has only the others."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from . import never_traced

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


def _base_name(name: str) -> str:
    return name.removeprefix("aten::").partition(".")[0]


@functools.cache
def _rules() -> dict[str, Callable[..., Any]]:
    unfit = {name for names in _UNFIT.values() for name in names.split()}
    rules = {}
    for op, rule in decomposition_table.items():
        schema = getattr(op, "_schema", None)
        if (
            schema is not None
            and op.namespace == "aten"
            and not schema.is_mutable
            and torch.Tag.nondeterministic_seeded not in op.tags
            and all(str(each.type) == "Tensor" and not each.alias_info for each in schema.returns)
            and any(str(each.type) == "Tensor" for each in schema.arguments)
            # The rule of a primitive operator only calls the operator.
            and _base_name(op.name()) not in {*unfit, *torch._prims.__all__}
        ):
            rules[op.name()] = rule
    return rules


def names() -> set[str]:
    return set(_rules())


def _is_probability(tensor: Tensor) -> bool:
    return bool(((tensor >= 0) & (tensor <= 1)).all())


@never_traced
def decompose(name: str, args: list[Any], kwargs: dict[str, Any]) -> Sequence[Tensor | None]:
    """Returns no results if the rule raises. The CPU's kernel then runs, or raises its own error."""
    with torch._C.DisableTorchFunction():
        first = next((each for each in args if isinstance(each, Tensor)), None)
        if first is None or not (first.is_floating_point() or _base_name(name) in _FOR_ANY_DTYPE):
            return ()
        try:
            if name == "aten::binary_cross_entropy" and not all(map(_is_probability, args[:2])):
                return ()
            results = _rules()[name](*args, **kwargs)
        except Exception:
            return ()
    if results is NotImplemented:
        return ()
    return (results,) if isinstance(results, Tensor) else tuple(results)
