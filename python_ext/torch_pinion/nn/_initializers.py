"""Turns PyTorch's initializers into the distribution of a table's rows, present and future."""

import math
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import nn

from .. import _C, _compat
from ._table import Table

Initializer = _C.Initializer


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


_DISTRIBUTIONS: dict[str, Callable[..., Initializer]] = {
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
NAMES = {*_DISTRIBUTIONS, *_AFFINE, *_RANDOM, "kaiming_uniform_"}
# These look at the tensor before they write it, and some then return early if it is empty.
_WHOLE_MATRIX = {each.__code__ for each in (nn.init.orthogonal_, nn.init.eye_, nn.init.sparse_)}
_KAIMING_NORMAL = nn.init.kaiming_normal_.__code__
CALLERS = {*_WHOLE_MATRIX, _KAIMING_NORMAL, _compat.TRUNCATED_NORMAL}


def apply(table: Table, weight: Any, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Returns whether the in-place function `name` has now been applied, as an initializer."""
    if name == "kaiming_uniform_":
        bound = math.sqrt(3) * _kaiming_std(**kwargs)
        table.initialize(_uniform(-bound, bound))
    elif name in _DISTRIBUTIONS and not weight.is_complex():
        own = {key: value for key, value in kwargs.items() if key != "tensor"}
        table.initialize(_DISTRIBUTIONS[name](*args, **own))
    elif name in _RANDOM or name in _DISTRIBUTIONS:
        _require_rows(weight, name)
        return False
    else:
        is_scalar = len(args) == 1 and not kwargs and isinstance(args[0], int | float)
        if name in _AFFINE and is_scalar and table.is_being_initialized():
            old, (factor, term) = table.core.initializer(), _AFFINE[name](args[0])
            scale, shift = old.scale * factor, old.shift * factor + term
            table.initialize(Initializer(old.uniform, scale, shift, old.low, old.high), False)
        return False  # the present rows may have been written since they were drawn
    return True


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
    return call() if name in NAMES else None


def _require_rows(weight: Any, name: str) -> None:
    if len(weight) == 0:
        raise ValueError(
            f"{name} would have no effect, as this embedding has no rows yet and cannot draw them "
            "that way. Use a normal, truncated normal, uniform or constant initializer, or update()"
        )
