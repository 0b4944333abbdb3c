"""Turns PyTorch's initializers into the distribution of a table's rows, present and future."""

import math
import numbers
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C, _compat
from ._table import Table

Initializer = _C.Initializer

_FARTHEST = 8  # standard deviations; no normal number is drawn farther out


def _normal(
    mean: float = 0, std: float = 1, a: float = -math.inf, b: float = math.inf, **_: Any
) -> Initializer:
    if std < 0:
        raise ValueError(f"std must be at least 0, not {std}")
    bounds = ((a - mean) / std, (b - mean) / std) if std > 0 else (-math.inf, math.inf)
    return Initializer(False, std, mean, *bounds)


def _uniform(a: float = 0, b: float = 1, **others: Any) -> Initializer:
    a, b = others.get("from", a), others.get("to", b)
    if a > b:
        raise ValueError(f"the bounds of a uniform distribution must be in order, not {a} and {b}")
    return Initializer(True, b - a, a, -math.inf, math.inf)


def _constant(value: Any = 0, val: Any = None) -> Initializer:
    return _normal(float(value if val is None else val), 0)


def _kaiming_std(tensor: Any, a: float, mode: str, nonlinearity: Any, **_: Any) -> float:
    if mode.lower() != "fan_in" and len(tensor) == 0:
        raise ValueError(f"an embedding without rows has no {mode}; use mode='fan_in'")
    fan = tensor.size(1 if mode.lower() == "fan_in" else 0)
    return nn.init.calculate_gain(nonlinearity, a) / math.sqrt(fan)


DISTRIBUTIONS: dict[str, Callable[..., Initializer]] = {
    "normal_": _normal,
    "uniform_": _uniform,
    "constant_": _constant,
    "fill_": _constant,
    "zero_": _constant,
}
# For `x.name_(c)`, the factor and the term that turn x into its new value.
_AFFINE: dict[str, Callable[[float], tuple[float, float]]] = {
    "mul_": lambda c: (c, 0),
    "div_": lambda c: (1 / c, 0),
    "add_": lambda c: (1, c),
    "sub_": lambda c: (1, -c),
}
_RANDOM = {"bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "random_"}
# These look at the tensor before they write it, and some then return early if it is empty.
_WHOLE_MATRIX = {each.__code__ for each in (nn.init.orthogonal_, nn.init.eye_, nn.init.sparse_)}
_KAIMING_NORMAL = nn.init.kaiming_normal_.__code__
CALLERS = {*_WHOLE_MATRIX, _KAIMING_NORMAL, _compat.TRUNCATED_NORMAL}


def apply(table: Table, weight: Any, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Returns whether the in-place function `name` has now been applied, as an initializer."""
    if name == "kaiming_uniform_":
        bound = math.sqrt(3) * _kaiming_std(**kwargs)
        table.initialize(_uniform(-bound, bound))
        return True
    own = {key: value for key, value in kwargs.items() if key != "tensor"}
    values = [*args, *own.values()]
    if name == "copy_" and _is_number(values[0]):
        name, args, own = "fill_", values[:1], {}
    if name in DISTRIBUTIONS and not weight.is_complex():
        table.initialize(DISTRIBUTIONS[name](*args, **own))
        return True
    if name in _RANDOM or name in DISTRIBUTIONS:
        _require_rows(weight, name)
    elif name == "copy_":
        refuse_if_lost(table, name)
    elif all(each is None or _is_number(each) for each in values) and table.is_being_initialized():
        if (new := _transformed(table.core.initializer(), name, args, own)) is not None:
            # The present rows may have been written since they were drawn, so arithmetic runs too.
            table.initialize(new, redraws=name == "erfinv_")
            return name == "erfinv_"
        refuse_if_lost(table, name)
    return False


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.dim() == 0)


def _transformed(old: Initializer, name: str, args: Any, kwargs: Any) -> Initializer | None:
    """The distribution after an in-place function of numbers, if an `Initializer` can hold it."""
    if name in _AFFINE and len(args) == 1 and not kwargs:
        factor, term = _AFFINE[name](float(args[0]))
        scale, shift = old.scale * factor, old.shift * factor + term
        return Initializer(old.uniform, scale, shift, old.low, old.high)
    # Libraries such as timm draw a truncated normal by uniform_, erfinv_, mul_, add_ and clamp_.
    ends = (0, 1) if old.uniform else (max(old.low, -_FARTHEST), min(old.high, _FARTHEST))
    least, most = sorted(old.shift + old.scale * end for end in ends)
    if name == "erfinv_" and old.uniform and -1 <= least < most <= 1:
        bounds = torch.tensor(
            [least, most], dtype=torch.float64, device="cpu"
        ).erfinv() * math.sqrt(2)
        return Initializer(False, math.sqrt(0.5), 0, *bounds.tolist())
    if name in ("clamp_", "clip_"):
        given = dict(zip(("min", "max"), args, strict=False)) | kwargs
        low, high, slack = given.get("min"), given.get("max"), 1e-6 * (most - least)
        if (low is None or low <= least + slack) and (high is None or high >= most - slack):
            return old
    return None


def refuse_if_lost(table: Table, name: str) -> None:
    """For a write that may be meant as an initializer, but tells nothing of later rows."""
    if table.is_being_initialized():
        _require_rows(table.weight(), name)


def answer(table: Table, weight: Any, name: str, caller: FrameType, call: Callable[[], Any]) -> Any:
    """What a function in `CALLERS` gets for its use of the weight; None to treat that as usual."""
    if caller.f_code is _compat.TRUNCATED_NORMAL:  # its steps differ between versions
        if not name.endswith("_"):
            return None
        table.initialize(
            _normal(**{key: caller.f_locals[key] for key in ("mean", "std", "a", "b")})
        )
        return weight
    if caller.f_code is _KAIMING_NORMAL:
        _kaiming_std(**caller.f_locals)
        return (1, weight.size(1)) if name == "shape" else None
    _require_rows(weight, caller.f_code.co_name)
    return call() if name.endswith("_") and name != "__get__" else None


def _require_rows(weight: Any, name: str) -> None:
    if len(weight) == 0:
        raise ValueError(
            f"{name} would have no effect, as this embedding has no rows yet and cannot draw them "
            "that way. Use a normal, truncated normal, uniform or constant initializer, or update()"
        )
