"""Rules that make an ATen operator on the device refuse, or run, as it does on CUDA.

A rule sees a call after autograd, where a kernel would. C++ tests its trigger, so a call that meets
none never reaches Python. No rule applies to the operators that a rule or a kernel calls itself.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from .. import _C, _compat

# It gets the operator, and its arguments as the schema has them, with the defaults filled in. It
# raises, returns the results, or returns NotImplemented to let the call go on.
Handler = Callable[..., Any]
_H = TypeVar("_H", bound=Handler)


@dataclass(frozen=True)
class _Rule:
    dtypes: tuple[torch.dtype, ...]
    deterministic: bool
    cpu_scalar: bool
    handler: Handler


_rules: dict[str, list[_Rule]] = defaultdict(list)


def rule(
    *names: str,
    dtypes: Iterable[torch.dtype] = (),
    deterministic: bool = False,
    cpu_scalar: bool = False,
) -> Callable[[_H], _H]:
    """Makes a handler a rule of the operators. Use it in a module that install() imports.

    "mm" names each overload of `mm` and `mm_`, and "mm.out" or "mm.default" only one. A name that
    this PyTorch lacks is skipped. Without a trigger, the rule sees every call. With some, it sees a
    call that has a device tensor of one of the `dtypes`, or is made in `deterministic` mode, or has
    a `cpu_scalar`: a CPU tensor without dimensions that does not stand for a Python number.
    """
    trigger = tuple(dtypes), deterministic, cpu_scalar

    def add(handler: _H) -> _H:
        for name in names:
            for overload in _overloads().get(name, ()):
                _rules[overload].append(_Rule(*trigger, handler))
        return handler

    return add


@functools.cache
def _overloads() -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            base, _, overload = name[6:].partition(".")
            for key in {base, base.removesuffix("_"), f"{base}.{overload or 'default'}"}:
                found[key].append(name)
    return dict(found)


@functools.cache
def _operator(name: str) -> Any:
    base, _, overload = name[6:].partition(".")
    return getattr(getattr(torch.ops.aten, base), overload or "default")


@_compat.never_traced
def _apply(name: str, position: int, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return _rules[name][position].handler(_operator(name), *args, **kwargs)


def may_apply(name: str, tensors: list[torch.Tensor]) -> bool:
    """For a compiled graph. Inductor takes any CPU scalar, so those rules do not count."""
    return any(
        any(tensor.dtype in each.dtypes for tensor in tensors)
        or (each.deterministic and torch.are_deterministic_algorithms_enabled())
        or not (each.dtypes or each.deterministic or each.cpu_scalar)
        for each in _rules.get(name, ())
    )


def install() -> None:
    triggers = {
        name: [_C.Trigger(list(each.dtypes), each.deterministic, each.cpu_scalar) for each in rules]
        for name, rules in _rules.items()
    }
    _C.stand_in_for_cuda(triggers, _apply)
