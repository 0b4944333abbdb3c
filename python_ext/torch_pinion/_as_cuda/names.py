"""Translates device names, and detects whether a caller is the user's program or PyTorch."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat

NAME = _compat.device_type()

_read_type: Callable[[torch.device], str] = vars(torch.device)["type"].__get__

# Dynamo evaluates the user's code in these modules, so calls from them count as the program's.
_FOR_THE_PROGRAM = tuple(
    f"torch._dynamo.variables.{name}" for name in ("builtin", "constant", "misc", "tensor", "torch")
)


@functools.cache
def _is_internal(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    # PyTorch's helpers for tests decide for the program which tests a GPU can run.
    is_programs = module in _FOR_THE_PROGRAM or str(module).startswith("torch.testing._internal")
    return package in ("torch", "torch_pinion", "triton") and not is_programs


def asked_by_program() -> bool:
    """Whether the calling function was itself called by user code, not by PyTorch or Pinion."""
    if torch.compiler.is_dynamo_compiling():
        return _traced_from_program()
    frame = sys._getframe(1).f_back
    return frame is None or not _is_internal(frame.f_globals.get("__name__"))


@_compat.run_while_tracing
def _traced_from_program() -> bool:
    frame = _compat._graph_being_traced().current_tx.parent.parent
    return frame is None or not _is_internal(frame.f_globals.get("__name__"))


@_compat.run_while_tracing
def true_type(device: torch.device) -> str:
    return _read_type(device)


def translate(value: Any) -> Any:
    if isinstance(value, str):
        return NAME + value[4:] if value == "cuda" or value.startswith("cuda:") else value
    if type(value) is torch.device and true_type(value) == "cuda":  # made before as_cuda()
        return torch.device(NAME, value.index)
    return value


def translated(*args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tuple(map(translate, args)), {name: translate(value) for name, value in kwargs.items()}


def translating(function: Callable[..., Any]) -> Callable[..., Any]:
    """Translates "cuda" in every argument. Use it only where that can only mean a device."""

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        for name in kwargs:
            kwargs[name] = translate(kwargs[name])
        return function(*map(translate, args), **kwargs)

    return call


def translating_defaults(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `translating`, but also translates "cuda" in the default arguments."""
    signature, inner = inspect.signature(function), translating(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return inner(*bound.args, **bound.kwargs)

    return call


def wrap(name: str, wrapper: Callable[[Any], Any], *owners: Any) -> None:
    """Wraps the first owner's attribute, if this PyTorch has it, and sets it on all owners."""
    if (original := getattr(owners[0], name, None)) is not None:
        wrapped = wrapper(original)
        for owner in owners:
            setattr(owner, name, wrapped)


def for_the_program(answer: Callable[..., Any]) -> Callable[[Any], Any]:
    """A wrapper that calls `answer` for the user's program, and the original for PyTorch."""

    def wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            return (answer if asked_by_program() else original)(*args, **kwargs)

        return call

    return wrapper
