"""Translates device names, and detects whether a caller is the user's program or PyTorch."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.jit import _builtins

from .. import _compat

NAME = _compat.device_type()

_read_type: Callable[[torch.device], str] = vars(torch.device)["type"].__get__

# Dynamo evaluates the user's code in these modules, so calls from them count as the program's.
_FOR_THE_PROGRAM = tuple(
    f"torch._dynamo.variables.{name}" for name in ("builtin", "constant", "misc", "tensor", "torch")
)

# These print tensors, avoid CUDA's nondeterministic kernels, refuse to capture some optimizers, and
# decide which tests a GPU can run.
_SPEAK_TO_THE_PROGRAM = (
    "torch._tensor_str",
    "torch.nn.functional",
    "torch.optim.optimizer",
    "torch.testing._internal",
    "torch.testing._comparison",
)


@functools.cache
def _is_internal(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    is_programs = module in _FOR_THE_PROGRAM or str(module).startswith(_SPEAK_TO_THE_PROGRAM)
    return package in ("torch", "torch_pinion", "triton") and not is_programs


def asked_by_program() -> bool:
    """Whether the calling function was itself called by user code, not by PyTorch or Pinion."""
    if torch.compiler.is_dynamo_compiling():
        return _traced_from_program()
    frame = sys._getframe(1).f_back
    return frame is None or not _is_internal(frame.f_globals.get("__name__"))


def program_frame() -> FrameType:
    """The innermost frame of the user's code, or else the outermost one."""
    frame = sys._getframe(1)
    while frame.f_back and _is_internal(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame


def refuse(what: str) -> NoReturn:
    raise RuntimeError(f"as_cuda() cannot stand in for {what}")


def refusing(what: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: refuse(what)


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
        if scripted := _builtins._find_builtin(original):  # TorchScript knows them by identity
            _builtins._register_builtin(wrapped, scripted)
        for owner in owners:
            setattr(owner, name, wrapped)


def for_the_program(answer: Callable[..., Any]) -> Callable[[Any], Any]:
    """A wrapper that calls `answer` for the user's program, and the original for PyTorch."""

    def wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            return (answer if asked_by_program() else original)(*args, **kwargs)

        return call

    return wrapper
