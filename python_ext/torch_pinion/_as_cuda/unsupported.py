"""Errors for what needs a real GPU."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch

from .. import _C, _compat
from .names import wrap


def _refusing(what: str) -> Callable[[Any], Callable[..., NoReturn]]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"as_cuda() cannot stand in for {what}, which need a real GPU")

    return lambda _: refuse


def _refuse_extensions(extensions: ModuleType) -> None:
    refusal = _refusing("CUDA extensions")

    def unless_for_cuda(build: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(build)
        def call(name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
            files = [sources] if isinstance(sources, str) else sources
            if kwargs.get("with_cuda") or any(
                str(each).endswith((".cu", ".cuh")) for each in files
            ):
                refusal(None)()
            return build(name, sources, *args, **kwargs)

        return call

    wrap("CUDAExtension", refusal, extensions)
    wrap("_jit_compile", unless_for_cuda, extensions)


def install() -> None:
    graphs = _refusing("CUDA graphs")
    for name in ("make_graphed_callables", "graph_pool_handle"):
        wrap(name, graphs, torch.cuda.graphs, torch.cuda)
    wrap("__new__", lambda _: staticmethod(graphs(None)), torch.cuda.CUDAGraph)
    wrap("__init__", graphs, torch.cuda.graph)
    # Every untranslated use of CUDA reaches this, as may a function imported before as_cuda().
    wrap(
        "_lazy_init",
        _refusing("calls to the CUDA runtime"),
        torch.cuda,
        torch.cuda.memory,
        torch.cuda.random,
    )
    _C.set_type_attribute(
        torch.Stream, "cuda_stream", property(_refusing("CUDA's stream handles")(None))
    )
    _compat.when_imported("torch.utils.cpp_extension", _refuse_extensions)
