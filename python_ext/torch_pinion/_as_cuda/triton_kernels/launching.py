"""Checks a launch as Triton's CUDA backend does, and runs its grid in the interpreter."""

import copy
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from triton._C.libtriton import ir
from triton.runtime import interpreter

from ..._device import module
from ..kernels import launch
from ..names import NAME, refuse, true_type
from .arithmetic import check_supported, mend_builder, scalar
from .functions import as_jit, mend_language, running

# The interpreter patches `triton.language` for all threads, so one kernel runs at a time.
_lock = threading.RLock()

_prepare = triton.JITFunction.run  # Triton's own launch, which stops short of the GPU in a warm-up


class Driver:
    """`triton.runtime.driver.active`."""

    def __init__(self) -> None:
        self.utils = SimpleNamespace(get_device_properties=self._properties)
        self.get_current_device = torch.cuda.current_device
        self.set_current_device = torch.cuda.set_device
        self.get_device_capability = torch.cuda.get_device_capability

    @staticmethod
    def _properties(device: int) -> dict[str, int]:
        """Those of an A100, but for the number of multiprocessors."""
        return {
            "max_shared_mem": 166912,
            "max_num_regs": 65536,
            "multiprocessor_count": torch.cuda.get_device_properties(device).multi_processor_count,
            "warpSize": 32,
            "sm_clock_rate": 1410000,
            "mem_clock_rate": 1215000,
            "mem_bus_width": 5120,
        }

    def is_active(self) -> bool:
        return True

    def get_current_target(self) -> Any:
        major, minor = self.get_device_capability()
        return triton.backends.compiler.GPUTarget("cuda", major * 10 + minor, 32)

    def get_current_stream(self, device: int) -> int:
        return torch.cuda.current_stream(device).cuda_stream

    def get_active_torch_device(self) -> torch.device:
        return torch.device(NAME, module.current_device())

    def get_device_interface(self) -> ModuleType:
        return torch.cuda

    def get_benchmarker(self) -> Any:
        return triton.testing.do_bench

    def get_empty_cache_for_benchmark(self) -> Tensor:
        return torch.empty(0, device=NAME)

    def clear_cache(self, cache: Tensor) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse(f"Triton's driver.active.{name}")


class _Compiled:
    """What a launch returns in place of a compiled kernel."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        refuse(f"`{name}` of a compiled Triton kernel")

    def __getitem__(self, grid: Any) -> NoReturn:
        refuse("the launch of a compiled Triton kernel")


@functools.cache
def _backend() -> Any:
    """NVIDIA's compiler, which checks launch options and knows the limits of `tl.dot`."""
    return triton.compiler.make_backend(Driver().get_current_target())


def check_source(
    kernel: Any, key: Any, signature: Any, device: int, constants: Any, options: Any, *rest: Any
) -> _Compiled:
    """Replaces compiling by its first stage, which takes milliseconds and finds most mistakes."""
    known, _, target, backend, _ = kernel.device_caches[device]
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = kernel.ASTSource(kernel, signature, constants, rest[0])
    functions, modules = backend.get_codegen_implementation(options), backend.get_module_map()
    source.make_ir(target, options, functions, modules, context)
    known[key] = compiled = _Compiled()
    return compiled


def run_kernel(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> _Compiled:
    if (jit := as_jit(kernel)).is_gluon():
        refuse(f"the Gluon kernel {kernel.__name__}")
    is_traced = any(
        isinstance(each, Tensor) and is_fake(each) for each in (*args, *kwargs.values())
    )
    if kernel is jit and not is_traced:
        with _lock:
            _prepare(kernel, *args, grid=grid, warmup=True, **kwargs)
    else:
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
    if warmup or is_traced:
        return _Compiled()
    kernel = jit
    given = {name: kwargs.pop(name) for name in kernel.arg_names if name in kwargs}
    bound = kernel.signature.bind(*args, **given)
    bound.apply_defaults()
    debug = bool(kwargs.get("debug", kernel.debug) or triton.knobs.runtime.debug)
    options = _backend().parse_options({"sanitize_overflow": debug, **kwargs, "debug": debug})
    for name in kwargs.keys() - vars(options).keys():
        raise KeyError(f"Keyword argument {name} was specified but unrecognised")
    sizes = [int(size) for size in (grid(dict(bound.arguments)) if callable(grid) else grid)]
    sizes = [*sizes, 1, 1][:3]
    if max(sizes[1:]) > 65535:
        raise RuntimeError("Triton Error [CUDA]: invalid argument")

    tensors: list[Tensor] = []
    makers = {
        param.name: _maker(bound.arguments[param.name], param, tensors) for param in kernel.params
    }
    # With TRITON_INTERPRET, as without as_cuda(), a kernel may use any CPU tensor.
    plain = {i: each for i, each in enumerate(tensors) if not _is_reachable(each)}

    def run(copies: list[Tensor]) -> None:
        rest = iter(copies)
        hosts = [plain[i] if i in plain else next(rest) for i in range(len(plain) + len(copies))]
        with _interpreting(hosts, options) as builder:
            bound = inspect.BoundArguments(
                kernel.signature, {name: make(hosts) for name, make in makers.items()}
            )
            builder.set_grid_dim(*sizes)
            for z, y, x in np.ndindex(*reversed(sizes)):
                builder.set_grid_idx(x, y, z)
                kernel(*bound.args, **bound.kwargs)

    if reachable := [each for i, each in enumerate(tensors) if i not in plain]:
        launch(kernel.__name__, reachable, run)
    else:
        run([])
    return _Compiled()


def _is_reachable(tensor: Tensor) -> bool:
    return true_type(tensor.device) == NAME or tensor.is_pinned()


def _maker(value: Any, param: Any, tensors: list[Tensor]) -> Callable[[list[Tensor]], Any]:
    """Moves the argument's tensors to `tensors`. The result rebuilds it from their host copies."""
    if isinstance(value, Tensor) and not param.is_constexpr:
        is_allowed = triton.knobs.runtime.interpret or value.numel() == 0
        if not _is_reachable(value) and not (is_allowed and value.is_cpu):
            raise ValueError(
                f"Pointer argument (at {param.num}) cannot be accessed from Triton (cpu tensor?)"
            )
        check_supported(triton.runtime.jit.mangle_type(triton.MockTensor(value.dtype))[1:])
        index = len(tensors)
        tensors.append(value)
        return lambda hosts: interpreter._implicit_cvt(hosts[index])
    if isinstance(value, (triton.TensorWrapper, interpreter.TensorDescriptor)):
        shell, index = copy.copy(value), len(tensors)
        _maker(value.base, param, tensors)
        shell.base = shell.data = None

        def around(hosts: list[Tensor]) -> Any:
            whole = copy.copy(shell)
            whole.base = hosts[index]
            return interpreter._implicit_cvt(whole)

        return around
    if param.is_constexpr:
        return lambda _: value
    if isinstance(value, tuple):
        parts = [_maker(each, param, tensors) for each in value]
        rebuild = getattr(type(value), "_make", tuple)
        return lambda hosts: rebuild(part(hosts) for part in parts)
    if isinstance(value, (int, float)):
        usual = "fp32" if isinstance(value, float) else triton.runtime.jit.mangle_type(value)
        name = param.annotation_type or usual
        return lambda _: scalar(value, tl.str_to_ty(name, None))
    return lambda _: value


@contextmanager
def _interpreting(hosts: list[Tensor], options: Any) -> Iterator[Any]:
    builder = interpreter.interpreter_builder
    storages = [each.untyped_storage() for each in hosts]
    bounds = [(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages]
    with _lock, np.errstate(all="ignore"):
        scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        try:
            mend_language(scope)
            mend_builder(scope, builder, bounds)
            scope.set_attr(builder, "options", options)
            scope.set_attr(builder, "codegen_fns", _backend().get_codegen_implementation(options))
            running.functions = {}
            yield builder
        except RuntimeError:
            raise
        except Exception as error:  # a GPU finds these when it compiles the kernel
            raise triton.CompilationError(None, None, repr(error)) from error
        finally:
            running.functions = None
            scope.restore()
