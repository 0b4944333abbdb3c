"""Every use of PyTorch's private Python API, and every difference between its versions."""

import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils import _pytree

from . import _C

T = TypeVar("T", bound=Tensor)

# What `__torch_function__` gets for an assignment to `.data`.
SET_DATA: Callable[..., None] = vars(torch._C.TensorBase)["data"].__set__


def device_type() -> str:
    """The PrivateUse1 device's name."""
    return torch._C._get_privateuse1_backend_name()


def register_device_module(name: str, module: ModuleType) -> None:
    torch._register_device_module(name, module)
    # This initialises the device in PyTorch's eyes. Until then it skips `synchronize()`.
    torch.accelerator.current_device_index()


def has_device_module(name: str) -> bool:
    return name in vars(torch) or f"torch.{name}" in sys.modules


def make_wrapper(cls: type[T], like: Tensor, device: torch.device) -> T:
    """A tensor of class `cls` with the shape, strides and dtype of `like`, and no memory."""
    return Tensor._make_wrapper_subclass(
        cls,
        like.shape,
        strides=like.stride(),
        storage_offset=like.storage_offset(),
        dtype=like.dtype,
        device=device,
    )


def has_own_memory(tensor: Tensor) -> bool:
    """False for subclasses that only wrap other tensors, and for tensors of zeros without data."""
    wraps = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return not (wraps or tensor._is_zerotensor()) and torch._C._has_storage(tensor)


def without_torch_function() -> AbstractContextManager[Any]:
    """Calls inside it skip the `__torch_function__` of tensor subclasses."""
    return cast(AbstractContextManager[Any], torch._C.DisableTorchFunctionSubclass())


def functions_named(name: str) -> list[Callable[..., Any]]:
    """`torch.NAME` and `Tensor.NAME` as `__torch_function__` gets them, even if patched since."""
    return [getattr(torch._C._VariableFunctions, name), getattr(Tensor, name)]


def with_python_warnings(op: Callable[..., Any]) -> Callable[..., Any]:
    """In 2.11 an operator that is called through `torch.ops` prints its warnings instead."""

    def call(*args: Any) -> Any:
        result, messages = _C.collect_warnings(op, args)
        for message in messages:
            warnings.warn(message, stacklevel=3)
        return result

    return call


def replace_tensors(cls: type[T], replace: Callable[[T], Tensor], tree: Any) -> Any:
    """Maps the instances of `cls` in nested lists, tuples and dicts."""
    return _pytree.tree_map_only(cls, replace, tree)


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that a call of an ATen operator writes to."""
    written = [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return _pytree.tree_leaves(written)


def has_out_arguments(op: Any) -> bool:
    return any(argument.is_out for argument in op._schema.arguments)


def decompose(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an operator's composite kernel, as autograd would have outside inference mode."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def format_wrapper(wrapper: Tensor, values: Tensor) -> str:
    """The repr of a tensor that has no memory of its own, showing `values`."""
    contents = torch._tensor_str._tensor_str(values, len(type(wrapper).__name__) + 1)
    return cast(str, torch._tensor_str._str(wrapper, tensor_contents=contents))
