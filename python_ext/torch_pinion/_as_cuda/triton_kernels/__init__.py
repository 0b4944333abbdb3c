"""Triton kernels, run by Triton's own interpreter on host copies of their arguments.

`@triton.jit` still makes its usual objects, whose launch is replaced. Where the interpreter would
silently differ from a compiled kernel, as it does for bfloat16, it is mended here. The other
modules of this package import Triton, so they are imported only once the program has.
"""

from importlib import import_module
from types import ModuleType
from typing import Any

from ... import _compat
from ..names import wrap


def _hide_from_dynamo(dynamo: ModuleType) -> None:
    """A launch breaks the graph, since Inductor cannot put a Triton kernel into CPU code."""

    def hide(triton: ModuleType) -> None:
        for cls in (
            triton.runtime.Autotuner,
            triton.runtime.Heuristics,
            *_function_classes(triton),
        ):
            wrap("run", dynamo.disable, cls)

    _compat.when_imported("triton", hide)


def _function_classes(triton: ModuleType) -> tuple[Any, Any]:
    return triton.JITFunction, import_module("triton.runtime.interpreter").InterpretedFunction


def _patch(triton: ModuleType) -> None:
    from .functions import bind, call_function
    from .launching import Driver, check_source, run_kernel

    for cls in _function_classes(triton):
        cls.run, cls.__call__, cls.__get__ = run_kernel, call_function, bind
    triton.JITFunction._do_compile = check_source
    wrap("_create_driver", lambda _: Driver, import_module("triton.runtime.driver"))
    # With equal timings the first configuration wins. They must not reach a GPU's cache on disk.
    tuner = triton.runtime.Autotuner
    tuner._bench = lambda *_, **__: [0.0, 0.0, 0.0]
    tuner.check_disk_cache = lambda self, key, configs, benchmark: benchmark()


def _keep_triton_ops_whole(trace: ModuleType) -> None:
    """The compiler then calls a `torch.library.triton_op` as it does any custom operator."""
    wrap("custom_triton_ops_decomposition_disabled", lambda _: lambda: True, trace)


def install() -> None:
    _compat.when_imported("triton", _patch)
    # Dynamo imports Triton before it is complete itself, so `_patch` cannot use it.
    _compat.when_imported("torch._dynamo", _hide_from_dynamo)
    _compat.when_imported("torch.export._trace", _keep_triton_ops_whole)
