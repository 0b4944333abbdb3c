"""Triton kernels, run by Triton's own interpreter on host copies of their arguments.

`@triton.jit` still makes its usual objects, whose launch is replaced. Where the interpreter would
silently differ from a compiled kernel, as it does for bfloat16, it is mended here.
"""

import __future__

import ast
import copy
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from .. import _compat
from .._device import module
from .kernels import launch
from .names import NAME, true_type, wrap

# Triton's modules, once the program has imported it.
triton: Any = None
tl: Any = None
interpreter: Any = None

# The interpreter patches `triton.language` for all threads, so one kernel runs at a time.
_lock = threading.RLock()


class _Running(threading.local):
    functions: dict[Any, Callable[..., Any]] | None = None  # those that the kernel has called
    bounds: Any = None  # the start and end addresses of the kernel's storages


_running = _Running()


def _refuse(what: str, /, *_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(f"as_cuda() cannot stand in for {what}, which needs a real GPU")


# Launching


class _Driver:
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
        _refuse(f"Triton's driver.active.{name}")


class _Compiled:
    """What a launch returns in place of a compiled kernel."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        _refuse(f"`{name}` of a compiled Triton kernel")

    def __getitem__(self, grid: Any) -> NoReturn:
        _refuse("the launch of a compiled Triton kernel")


@functools.cache
def _backend() -> Any:
    """NVIDIA's compiler, which checks launch options and knows the limits of `tl.dot`."""
    return triton.compiler.make_backend(_Driver().get_current_target())


def _run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> _Compiled:
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    kernel = _as_jit(kernel)
    if kernel.is_gluon():
        _refuse(f"the Gluon kernel {kernel.__name__}")
    given = {name: kwargs.pop(name) for name in kernel.arg_names if name in kwargs}
    bound = kernel.signature.bind(*args, **given)
    bound.apply_defaults()
    debug = bool(kwargs.get("debug", kernel.debug) or triton.knobs.runtime.debug)
    options = _backend().parse_options({"sanitize_overflow": debug, **kwargs, "debug": debug})
    for name in kwargs.keys() - vars(options).keys():
        raise KeyError(f"Keyword argument {name} was specified but unrecognised")
    if warmup or any(isinstance(each, Tensor) and is_fake(each) for each in bound.args):
        return _Compiled()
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
        _check_supported(triton.runtime.jit.mangle_type(triton.MockTensor(value.dtype))[1:])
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
        return lambda _: _scalar(value, tl.str_to_ty(name, None))
    return lambda _: value


def _scalar(value: float, dtype: Any) -> Any:
    return tl.tensor(_stored(np.array([value]), dtype), dtype)


@contextmanager
def _interpreting(hosts: list[Tensor], options: Any) -> Iterator[Any]:
    builder = interpreter.interpreter_builder
    storages = [each.untyped_storage() for each in hosts]
    bounds = [(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages]
    with _lock, np.errstate(all="ignore"):
        scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        try:
            _mend_language(scope)
            _mend_builder(scope, builder)
            scope.set_attr(builder, "options", options)
            scope.set_attr(builder, "codegen_fns", _backend().get_codegen_implementation(options))
            _running.functions, _running.bounds = {}, bounds
            yield builder
        except RuntimeError:
            raise
        except Exception as error:  # a GPU finds these when it compiles the kernel
            raise triton.CompilationError(None, None, repr(error)) from error
        finally:
            _running.functions = None
            scope.restore()


# Functions with `@triton.jit`


def _as_jit(function: Any) -> Any:
    """With TRITON_INTERPRET, `@triton.jit` makes an object that knows less about its source."""
    if isinstance(function, triton.JITFunction):
        return function
    if "_as_jit" not in vars(function):
        function._as_jit = triton.JITFunction(function.fn, **function.kwargs)
    return function._as_jit


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _running.functions is None:
        raise RuntimeError("Cannot call @triton.jit'd outside of the scope of a kernel")
    if function.fn not in _running.functions:
        _running.functions[function.fn] = _interpretable(_as_jit(function))
    return _running.functions[function.fn](*args, **kwargs)


def _bind(function: Any, instance: Any, owner: type | None = None) -> Any:
    """Triton's compiler binds methods such as `x.sum` by itself."""
    is_value = isinstance(instance, tl.core.base_value)
    return functools.partial(function, instance) if is_value else function


def _interpretable(jit: Any) -> Callable[..., Any]:
    """Triton's own rewriter would lose the closure, and add names to the user's module."""
    scope = {
        name: value
        for name, value in vars(interpreter).items()
        if name.startswith(("interpreter_", "_Interpreter"))
    }
    scope |= {"range": _range, "_logical": _logical, "_not": _not}
    scope |= {"min": _extreme(min, tl.minimum), "max": _extreme(max, tl.maximum)}
    scope |= {name: _as_patched(value) for name, value in jit.get_capture_scope().items()}
    above = next(i for i, line in enumerate(jit.raw_src) if line.lstrip().startswith("def "))
    code = _rewrite(jit.src, jit.fn.__code__.co_filename, jit.starting_line_number + above)
    function = FunctionType(code, scope, argdefs=jit.fn.__defaults__)
    function.__kwdefaults__ = jit.fn.__kwdefaults__
    return function


def _as_patched(value: Any) -> Any:
    """A function of the language that was imported by name has missed the interpreter's patches."""
    if type(value) in (FunctionType, type) and str(value.__module__).startswith("triton.language"):
        home = import_module(value.__module__)
        return getattr(home, value.__name__, value)
    return value


@functools.cache
def _rewrite(source: str, file: str, line: int) -> CodeType:
    tree = interpreter.ASTTransformer().visit(_Logic().visit(ast.parse(source)))
    ast.increment_lineno(ast.fix_missing_locations(tree), line - 1)
    outer = compile(tree, file, "exec", __future__.annotations.compiler_flag)
    inner = (each for each in outer.co_consts if isinstance(each, CodeType))
    return next(each for each in inner if each.co_name == tree.body[0].name)


class _Logic(ast.NodeTransformer):
    """`and`, `or` and `not` act on each element, but the interpreter takes any block for true."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(nothing, self.visit(each)) for each in node.values]
        decisive = ast.Constant(isinstance(node.op, ast.Or))
        return ast.Call(ast.Name("_logical", ast.Load()), [decisive, *operands], [])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return ast.Call(ast.Name("_not", ast.Load()), [self.visit(node.operand)], [])


def _logical(decisive: bool, *operands: Callable[[], Any]) -> Any:
    """As in a compiled kernel, only a constant ends the evaluation early."""
    result = None
    for operand in operands:
        value = operand()
        if not isinstance(value, tl.tensor):
            if bool(value) == decisive:
                return value
        elif result is None:
            result = value
        else:
            result = result.logical_or(value) if decisive else result.logical_and(value)
    return value if result is None else result


def _not(value: Any) -> Any:
    return value.__not__() if isinstance(value, tl.tensor) else not value


def _extreme(of_constants: Callable[..., Any], of_tensors: Callable[..., Any]) -> Any:
    def extreme(*values: Any, **options: Any) -> Any:
        if any(isinstance(each, tl.tensor) for each in values):
            return functools.reduce(functools.partial(of_tensors, **options), values)
        return of_constants(*values)

    return extreme


def _range(arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **__: Any) -> Iterator[Any]:
    """A compiled loop's variable is a tensor, where the interpreter's is a Python integer."""
    limits = [*((0, arg1) if arg2 is None else (arg1, arg2)), 1 if step is None else step]
    semantic = interpreter.interpreter_semantic
    dtypes = [semantic.to_tensor(each).dtype for each in limits]
    dtype = functools.reduce(semantic.integer_promote_impl, dtypes)
    return (_scalar(i, dtype) for i in range(*limits))


def _mend_language(scope: Any) -> None:
    cuda = import_module("triton.language.extra.cuda")
    for each in (cuda, tl.extra.cuda, cuda.libdevice):  # Triton executes that package twice
        interpreter._patch_builtin(each, interpreter.interpreter_builder, scope)
    # These are empty functions, which the compiler replaces by its target's.
    portable = import_module("triton.language.extra.libdevice")
    for name, _ in inspect.getmembers(portable, inspect.isfunction):
        missing = functools.partial(_refuse, f"libdevice.{name} in a Triton kernel")
        scope.set_attr(portable, name, getattr(cuda.libdevice, name, missing))
    for name in ("reduce", "associative_scan"):
        mended = _in_float32(getattr(tl, name))
        for owner in (tl, tl.core, tl.tensor):
            scope.set_attr(owner, name, mended)
    scope.set_attr(tl, "range", _range)
    # Triton 3.6 does not patch methods such as `x.exp()`.
    for name, function in inspect.getmembers(tl.math, inspect.isfunction):
        if hasattr(tl.tensor, name):
            scope.set_attr(tl.tensor, name, function)
    # Triton 3.6 calls int() on an array of one element, which NumPy no longer allows.
    scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))


def _in_float32(combine: Callable[..., Any]) -> Callable[..., Any]:
    def call(input: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(input, tl.tensor):
            return call((input,), *args, **kwargs)[0]
        wide = tuple(each.to(tl.float32) if each.dtype.is_bf16() else each for each in input)
        results = combine(wide, *args, **kwargs)
        return tuple(new.to(old.dtype) for new, old in zip(results, input, strict=True))

    return call


# Arithmetic and memory

# NumPy lacks these, so the interpreter keeps their bits in integers, and would compute with those.
_PACKED = {"bf16": (torch.bfloat16, torch.uint16), "fp8e5": (torch.float8_e5m2, torch.uint8)}


def _check_supported(name: str) -> None:
    if name == "fp8e4b15":
        _refuse("tl.float8e4b15 in a Triton kernel")
    if name.startswith("fp8") and name not in _PACKED:
        raise triton.CompilationError(None, None, f"type {name} not supported in this architecture")


def _is_packed(value: Any) -> bool:
    """A comparison's result has its operands' type but holds booleans, so check the data too."""
    is_handle = isinstance(value, interpreter.TensorHandle)
    return is_handle and value.data.dtype.kind == "u" and value.dtype.scalar.name in _PACKED


def _numbers(handle: Any) -> Any:
    if not _is_packed(handle):
        return handle.data
    dtype, _ = _PACKED[handle.dtype.scalar.name]
    return torch.from_numpy(np.array(handle.data)).view(dtype).float().numpy()


def _stored(numbers: Any, dtype: Any) -> Any:
    dtype = dtype.scalar
    _check_supported(dtype.name)
    if dtype.name not in _PACKED:
        return interpreter.TensorHandle(numbers.astype(interpreter._get_np_dtype(dtype)), dtype)
    packed, bits = _PACKED[dtype.name]
    values = torch.from_numpy(np.array(numbers, np.float32))
    if dtype.is_fp8():  # the conversion saturates
        values = values.clamp(-torch.finfo(packed).max, torch.finfo(packed).max)
    return interpreter.TensorHandle(values.to(packed).view(bits).numpy(), dtype)


def _unpacking(compute: Callable[..., Any], keeps_type: bool = True) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        packed = [each for each in args if _is_packed(each)]
        result = compute(*(_stored(_numbers(x), tl.float32) if _is_packed(x) else x for x in args))
        if packed and keeps_type and result.data.dtype.kind == "f":
            return _stored(result.data, packed[0].dtype)
        return result

    return call


def _checking(access: Callable[..., Any], pointers: int, mask: int | None) -> Callable[..., Any]:
    """The interpreter follows any address, so a stray one would corrupt or end the process."""

    def call(*args: Any, **kwargs: Any) -> Any:
        strays = args[pointers].data
        if mask is not None:
            strays = strays[np.broadcast_to(args[mask].data, strays.shape).astype(bool)]
        size = max(1, args[pointers].get_element_ty().primitive_bitwidth // 8)
        for start, end in _running.bounds:
            strays = strays[(strays < start) | (strays > max(end - size, 0))]
        if strays.size:
            raise RuntimeError(
                "as_cuda() cannot stand in for a Triton load, store or atomic outside the tensors "
                "that the kernel was given. Check its masks, and pass tensors in place of addresses"
            )
        return access(*args, **kwargs)

    return call


# CUDA's math library, by the names of its functions for float64.
_LIBDEVICE: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name)
    for names in (
        "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2",
        "expm1 floor fmod hypot isinf isnan lgamma log log10 log1p log2 pow rsqrt signbit sin sinh",
        "sqrt tan tanh trunc",
    )
    for name in names.split()
} | {
    "abs": torch.abs,
    "cbrt": lambda x: (x.abs() ** (1 / 3)).copysign(x),
    "erfcx": torch.special.erfcx,
    "exp10": lambda x: 10**x,
    "fabs": torch.abs,
    "fdiv_rn": torch.div,
    "fdivide": torch.div,
    "finite": torch.isfinite,
    "fma": lambda x, y, z: x * y + z,
    "isfinite": torch.isfinite,
    "llrint": torch.round,
    "nearbyint": torch.round,
    "normcdf": torch.special.ndtr,
    "normcdfinv": torch.special.ndtri,
    "powi": torch.pow,
    "rint": torch.round,
    "round": lambda x: x.trunc() + (x.frac().nan_to_num() * 2).trunc(),
    "saturate": lambda x: x.nan_to_num().clamp(0, 1),
}


def _external(_: str, __: str, symbol: str, args: list[Any], dtype: Any, ___: bool) -> Any:
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    if name not in _LIBDEVICE and name.endswith(("f", "d")):  # a suffix for the arguments' type
        name = name[:-1]
    if name not in _LIBDEVICE or not symbol.startswith("__nv_"):
        _refuse(f"the external function {symbol} in a Triton kernel")
    values = [torch.from_numpy(np.array(_numbers(each), np.float64)) for each in args]
    return _stored(_LIBDEVICE[name](*values).numpy(), dtype)


def _mend_builder(scope: Any, builder: Any) -> None:
    convert, atomic = builder.create_fp_to_fp, builder.create_atomic_rmw

    def cast(source: Any, dtype: Any, rounding: Any = None) -> Any:
        if rounding == interpreter._ir.ROUNDING_MODE.RTZ:
            return convert(source, dtype, rounding)
        return _stored(_numbers(source), dtype)

    def update(operation: Any, pointers: Any, values: Any, mask: Any, *order: Any) -> Any:
        if not _is_packed(values) or operation != interpreter._ir.ATOMIC_OP.FADD:
            return atomic(operation, pointers, values, mask, *order)
        before = np.zeros_like(values.data)
        for index in map(tuple, np.argwhere(mask.data)):  # one by one, as addresses may repeat
            address, value, on = (np.array([x.data[index]]) for x in (pointers, values, mask))
            old = interpreter._interpreter.load(address, on, value, value.dtype)
            both = interpreter.TensorHandle(np.stack([old, value]), values.dtype)
            total = _stored(_numbers(both).sum(0), values.dtype)
            interpreter._interpreter.store(address, total.data, on)
            before[index] = old[0]
        return interpreter.TensorHandle(before, values.dtype)

    def check(condition: Any, message: str) -> None:
        if not condition:
            raise RuntimeError(f"CUDA error: device-side assert triggered: {message}")

    mended = {
        name: _unpacking(getattr(builder, name))
        for name in ("binary_op", "unary_op", "ternary_op", "create_fma")
    } | {
        "cast_impl": cast,
        "create_fp_to_fp": cast,
        "get_bf16": lambda value: _stored(np.array([value]), tl.bfloat16),
        "create_dot": _unpacking(builder.create_dot, keeps_type=False),
        "create_masked_load": _checking(builder.create_masked_load, 0, 1),
        "create_masked_store": _checking(builder.create_masked_store, 0, 2),
        "create_atomic_cas": _checking(builder.create_atomic_cas, 0, None),
        "create_atomic_rmw": _checking(update, 1, 3),
        "create_assert": check,
        "create_extern_elementwise": _external,
        "create_inline_asm": functools.partial(_refuse, "tl.inline_asm_elementwise"),
    }
    for name, function in mended.items():
        scope.set_attr(builder, name, function)


# Installation


def _hide_from_dynamo(dynamo: ModuleType) -> None:
    """A launch breaks the graph, since Inductor cannot put a Triton kernel into CPU code."""

    def hide(package: ModuleType) -> None:
        for cls in (package.runtime.Autotuner, package.runtime.Heuristics, *_function_classes()):
            wrap("run", dynamo.disable, cls)

    _compat.when_imported("triton", hide)


def _function_classes() -> tuple[Any, Any]:
    return triton.JITFunction, interpreter.InterpretedFunction


def _patch(package: ModuleType) -> None:
    global triton, tl, interpreter
    triton, tl, interpreter = package, package.language, import_module("triton.runtime.interpreter")
    for cls in _function_classes():
        cls.run, cls.__call__, cls.__get__ = _run, _call, _bind
    wrap("_create_driver", lambda _: _Driver, import_module("triton.runtime.driver"))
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
