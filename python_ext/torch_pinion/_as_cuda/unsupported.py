"""Errors for what needs a real GPU."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch.sparse.semi_structured import SparseSemiStructuredTensor

from .. import _compat
from .names import NAME, program_frame, refuse, refusing, true_type, wrap


def _refuse_extensions(extensions: ModuleType) -> None:
    def unless_for_cuda(build: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(build)
        def call(name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
            files = [sources] if isinstance(sources, str) else sources
            if kwargs.get("with_cuda") or any(
                str(each).endswith((".cu", ".cuh")) for each in files
            ):
                refuse(f"the CUDA extension {name}")
            return build(name, sources, *args, **kwargs)

        return call

    wrap("CUDAExtension", lambda _: refusing("CUDAExtension"), extensions)
    wrap("_jit_compile", unless_for_cuda, extensions)


def _refuse_the_runtime() -> NoReturn:
    """Names the function that the program has called, or its line if that is a built-in."""
    frame, program = sys._getframe(1), program_frame()
    if frame is program:
        refuse(f"the call at {frame.f_code.co_filename}:{frame.f_lineno}")
    while frame.f_back and frame.f_back is not program:
        frame = frame.f_back
    refuse(f"{frame.f_globals['__name__']}.{frame.f_code.co_name}")


def _without_cuda_arrays(original: property) -> property:
    def describe(tensor: torch.Tensor) -> Any:
        if true_type(tensor.device) == NAME:  # libraries ask with hasattr()
            raise AttributeError("as_cuda() cannot stand in for __cuda_array_interface__")
        return original.__get__(tensor)

    return property(describe)


def install() -> None:
    wrap("__cuda_array_interface__", _without_cuda_arrays, torch.Tensor)
    sparse = refusing("semi-structured sparse tensors")
    wrap("_validate_device_dim_dtype_shape", lambda _: sparse, SparseSemiStructuredTensor)
    # Every untranslated use of CUDA reaches this, as may a function imported before as_cuda().
    homes = torch.cuda, torch.cuda.memory, torch.cuda.random
    wrap("_lazy_init", lambda _: _refuse_the_runtime, *homes)
    wrap(
        "__call__", lambda _: refusing("a jiterator's kernel"), torch.cuda.jiterator._JittedFunction
    )
    _compat.when_imported("torch.utils.cpp_extension", _refuse_extensions)
