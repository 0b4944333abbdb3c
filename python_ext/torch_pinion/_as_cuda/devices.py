"""Device objects, tensors and storages."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _device

from .. import _C
from .names import NAME, asked_by_program, translate, translated, translating, true_type, wrap

# Functions that take a `device` and are not ATen operators.
_FACTORIES = ("tensor", "as_tensor", "asarray", "from_dlpack", "get_device_module")
_METHODS = ("to", "new", "new_tensor", "pin_memory", "is_pinned")


class _Cuda(str):
    """The `device.type` "cuda". It also equals the real name, for code that knows Pinion."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in ("cuda", NAME)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("cuda",)


_CUDA = _Cuda("cuda")


def install() -> None:
    _device._device_constructors()  # caches the functions that a default device must recognise
    _patch_device_objects()
    _patch_functions()
    _patch_tensors()
    # Files name the device `cuda`, as they would on a GPU. A lower number goes first.
    torch.serialization.register_package(15, _location_of, _restore)


def _patch_device_objects() -> None:
    for cls in (torch.device, torch.Generator, torch.Stream, torch.Event, torch.UntypedStorage):
        _C.rewrite_constructor_arguments(cls, translated)

    def type_of(device: torch.device) -> str:
        name = true_type(device)
        if name != NAME or not asked_by_program():
            return name
        return "cuda" if torch.compiler.is_dynamo_compiling() else _CUDA

    def as_text(original: Callable[[torch.device], str]) -> Callable[[torch.device], str]:
        return lambda device: original(device).replace(NAME, "cuda" if asked_by_program() else NAME)

    def reduce(device: torch.device) -> Any:
        name = "cuda" if true_type(device) == NAME else true_type(device)
        return torch.device, (name,) if device.index is None else (name, device.index)

    _C.set_type_attribute(torch.device, "type", property(type_of))
    _C.set_type_attribute(torch.device, "__reduce__", reduce)
    for name in ("__str__", "__repr__"):
        _C.set_type_attribute(torch.device, name, as_text(vars(torch.device)[name]))


def _with_device(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = translate(kwargs["device"])
        return function(*args, **kwargs)

    return call


def _patch_functions() -> None:
    schemas = (each for each in torch._C._jit_get_all_schemas() if each.name.startswith("aten::"))
    names = {
        each.name[6:] for each in schemas if any(arg.name == "device" for arg in each.arguments)
    }
    for name in names:
        if name.startswith("fft_"):
            wrap(name[4:], _with_device, torch.fft)
        elif name.startswith("new_"):
            wrap(name, _with_device, Tensor)
        elif not name.startswith("_") and inspect.isbuiltin(vars(torch).get(name)):
            wrap(name, _with_device, torch)
    for name in _FACTORIES:
        wrap(name, translating, torch)
    wrap("_parse_to", translating, torch._C._nn)


def _patch_tensors() -> None:
    move: Callable[..., Tensor] = Tensor.to

    def cuda(
        tensor: Tensor,
        device: Any = None,
        non_blocking: bool = False,
        memory_format: Any = torch.preserve_format,
    ) -> Tensor:
        target = torch.device(NAME if device is None else device)
        if true_type(target) != NAME:
            raise RuntimeError(f"Invalid device, must be cuda device, not {target}")
        return move(tensor, target, non_blocking=non_blocking, memory_format=memory_format)

    def is_cuda(value: Any) -> bool:
        name = true_type(value.device)
        return name == "cuda" or (name == NAME and asked_by_program())

    for name in _METHODS:
        wrap(name, translating, Tensor)
    wrap("type", _with_legacy_types, Tensor)
    wrap("cuda", lambda original: functools.wraps(original)(cuda), Tensor)
    wrap("cuda", lambda _: getattr(torch.UntypedStorage, NAME), torch.UntypedStorage)
    for cls in (Tensor, torch.UntypedStorage):
        cls.is_cuda = property(is_cuda)  # type: ignore[assignment]
    # A lazy module's uninitialised parameters allow only listed methods, so list the patched `to`.
    vars(torch.nn.parameter)["UninitializedTensorMixin"]._allowed_methods.append(Tensor.to)
    for name in list(vars(torch.cuda)):
        if name.endswith("Tensor") and hasattr(torch, name) and name != "Tensor":
            setattr(
                torch.cuda,
                name,
                _LegacyType(name, (), {"dtype": getattr(torch, name).dtype, "is_cuda": True}),
            )


class _LegacyType(type):
    """Such as `torch.cuda.FloatTensor`."""

    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return getattr(torch, cls.__name__)(*args).cuda(device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and (true_type(value.device), value.dtype) == (
            NAME,
            cls.dtype,
        )


def _with_legacy_types(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def convert(
        tensor: Tensor, dtype: Any = None, non_blocking: bool = False, **options: Any
    ) -> Any:
        if dtype is None:
            return original(tensor).replace(NAME, "cuda" if asked_by_program() else NAME)
        if isinstance(dtype, str) and dtype.startswith("torch.cuda."):
            dtype = getattr(torch.cuda, dtype.rpartition(".")[2])
        if isinstance(dtype, _LegacyType):
            moved = tensor if true_type(tensor.device) == NAME else tensor.cuda(None, non_blocking)
            return moved.to(dtype.dtype)
        return original(tensor, dtype, non_blocking, **options)

    return convert


def _location_of(storage: Any) -> str | None:
    return f"cuda:{storage.device.index}" if true_type(storage.device) == NAME else None


def _restore(storage: Any, location: str) -> Any:
    own = translate(location)
    return None if own == location else torch.serialization.default_restore_location(storage, own)
