"""Patches `torch.compile`: its default backend, and how Dynamo treats the patched functions."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import Any, NoReturn

import torch
from torch._ops import HigherOrderOperator, OpOverload

from .. import _compat
from .._compile import needs_the_device
from . import cuda_module, custom_ops, devices, names, rules, training
from .names import wrap

# These return the same values for the life of the process, so Dynamo may fold them.
_CUDA_FACTS = (
    "device_count",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "is_tf32_supported",
)

# Dynamo guards the state of autocast by itself.
_AUTOCAST_FACTS = ("get_autocast_dtype", "get_autocast_gpu_dtype", "is_autocast_enabled")

# An `nccl` group refuses the CPU tensors that Inductor's code would give it.
_COLLECTIVES = ("c10d", "_c10d_functional", "_dtensor::")


def _with_our_backend(compile_model: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compile_model)
    def call(*args: Any, backend: Any = None, **kwargs: Any) -> Any:
        return compile_model(
            *args, backend="pinion" if backend in (None, "inductor") else backend, **kwargs
        )

    return call


def _fold_facts(dynamo: ModuleType) -> None:
    """Dynamo constant-folds PyTorch's functions by identity, so register their replacements."""
    tables = dynamo.variables.torch
    dynamo.utils.common_constant_types.add(cuda_module.Properties)
    facts = [getattr(torch.cuda, name) for name in _CUDA_FACTS]
    facts += [getattr(torch, name) for name in _AUTOCAST_FACTS]
    for function in [*facts, torch.cuda.current_device]:
        dynamo.allow_in_graph(function)
        tables.constant_fold_functions[function] = None
    tables.constant_fold_functions_need_guards[torch.cuda.current_device] = None
    # A guard would call it from PyTorch's code, and get a different result than the program did.
    tables.constant_fold_functions_need_guards.pop(torch.cuda.is_initialized, None)


def _code_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_within(constant)


def _skip_stand_ins(dynamo: ModuleType) -> None:
    """A patch compiled as a separate frame, as after a graph break, cannot find its caller."""
    for module in (cuda_module, devices, names, training):
        for _, function in inspect.getmembers(module, inspect.isfunction):
            if function.__globals__ is vars(module):
                for code in _code_within(function.__code__):
                    dynamo.eval_frame.skip_code(code)


def _has_cuda_behaviour(node: torch.fx.Node) -> bool:
    """Whether the node may meet a rule, is a collective, or has the user's kernel for `cuda`."""
    if isinstance(node.target, HigherOrderOperator) and "flex_attention" in node.target.name():
        return True  # Inductor's kernel for the CPU is only for some kinds of inference
    values = _compat.leaves([each.meta.get("val") for each in node.all_input_nodes])
    tensors = [each for each in values if isinstance(each, torch.Tensor)]
    # An operator that changes its arguments is itself the first argument of a node.
    names = [op.name() for op in (node.target, *node.args[:1]) if isinstance(op, OpOverload)]
    return any(
        name.startswith(_COLLECTIVES)
        or rules.may_apply(name, tensors)
        or custom_ops.is_mirrored(name)
        for name in names
    )


def _prepare(dynamo: ModuleType) -> None:
    def break_graph(*_: Any, **__: Any) -> NoReturn:
        raise dynamo.exc.Unsupported("as_cuda() cannot compile a torch.cuda.device block")

    _fold_facts(dynamo)
    _skip_stand_ins(dynamo)
    dynamo.variables.CUDADeviceVariable.create = staticmethod(break_graph)


def install() -> None:
    needs_the_device.append(_has_cuda_behaviour)
    wrap("compile", _with_our_backend, torch)
    _compat.when_imported("torch._dynamo", _prepare)
