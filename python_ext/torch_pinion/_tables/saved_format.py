"""Helpers for the functions that load saved tables, which must validate the version and fields."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import _C

F = TypeVar("F", bound=Callable[..., Any])

VERSION = _C.FORMAT_VERSION

Reduced = tuple[Any, tuple[Any, ...]]


def loader(function: F) -> F:
    """Gives a function the module name used in saved files, and allows it in `weights_only`."""
    function.__module__ = "torch_pinion._saved"
    torch.serialization.add_safe_globals([function])
    return function


def reduced(load: Any, state: dict[str, Any], instance: Any = None, base: Any = None) -> Reduced:
    is_subclass = base is not None and type(instance) is not base
    return load, (VERSION, state | ({"class": type(instance)} if is_subclass else {}))


def fields(version: int, state: dict[str, Any], **types: Any) -> list[Any]:
    if type(version) is not int or version != VERSION:
        raise ValueError(
            f"this table was saved in format version {version!r}, and this Pinion reads version "
            f"{VERSION}; upgrade torch-pinion"
        )
    for name, kind in types.items():
        present = isinstance(state, dict) and name in state and isinstance(state[name], kind)
        require(present, f"its field {name!r} is missing or of the wrong type")
    return [state[name] for name in types]


def class_of(state: dict[str, Any], base: type) -> Any:
    cls = state.get("class", base)
    require(isinstance(cls, type) and issubclass(cls, base), f"it is not a {base.__name__}")
    return cls


def require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(f"this saved table is damaged: {fault}") from None
