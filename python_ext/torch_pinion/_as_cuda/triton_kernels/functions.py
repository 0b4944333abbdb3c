"""Makes a `@triton.jit` function mean in the interpreter what it means when it is compiled."""

import __future__

import ast
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any

import triton
import triton.language as tl
from triton.runtime import interpreter

from ..names import refusing
from .arithmetic import scalar


class _Running(threading.local):
    functions: dict[Any, Callable[..., Any]] | None = None  # those that the kernel has called


running = _Running()


def as_jit(function: Any) -> Any:
    """With TRITON_INTERPRET, `@triton.jit` makes an object that knows less about its source."""
    if isinstance(function, triton.JITFunction):
        return function
    if "_as_jit" not in vars(function):
        function._as_jit = triton.JITFunction(function.fn, **function.kwargs)
    return function._as_jit


def call_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if running.functions is None:
        raise RuntimeError("Cannot call @triton.jit'd outside of the scope of a kernel")
    if function.fn not in running.functions:
        running.functions[function.fn] = _interpretable(as_jit(function))
    return running.functions[function.fn](*args, **kwargs)


def bind(function: Any, instance: Any, owner: type | None = None) -> Any:
    """Triton's compiler binds methods such as `x.sum` by itself."""
    is_value = running.functions is not None and isinstance(instance, tl.core.base_value)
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
    return (scalar(i, dtype) for i in range(*limits))


def mend_language(scope: Any) -> None:
    cuda = import_module("triton.language.extra.cuda")
    for each in (cuda, tl.extra.cuda, cuda.libdevice):  # Triton executes that package twice
        interpreter._patch_builtin(each, interpreter.interpreter_builder, scope)
    # These are empty functions, which the compiler replaces by its target's.
    portable = import_module("triton.language.extra.libdevice")
    for name, _ in inspect.getmembers(portable, inspect.isfunction):
        missing = refusing(f"libdevice.{name} in a Triton kernel")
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
