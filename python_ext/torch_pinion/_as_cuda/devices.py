"""Device objects, tensors and storages."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._device import dlpack
from .names import NAME, asked_by_program, translate, translating, true_type, wrap


def install() -> None:
    _C.read_cuda_as_the_device()
    _translate_earlier_devices()
    wrap("get_device_module", translating, torch)
    _patch_device_objects()
    _patch_tensors()
    dlpack.shares_with_the_cpu = False
    # Files name the device `cuda`, as they would on a GPU. A lower number goes first.
    torch.serialization.register_package(15, _location_of, _restore)


def _patch_device_objects() -> None:
    def type_of(device: torch.device) -> str:
        name = true_type(device)
        return "cuda" if name == NAME and asked_by_program() else name

    def as_text(original: Callable[[torch.device], str]) -> Callable[[torch.device], str]:
        return lambda device: original(device).replace(NAME, "cuda" if asked_by_program() else NAME)

    def formatted(device: torch.device, spec: str) -> str:
        """PyTorch formats a device for its messages, and for the code that it generates."""
        caller = sys._getframe(1).f_globals.get("__name__", "")
        is_code = caller.startswith(("torch._inductor", "torch.fx", "torch._dynamo.guards"))
        return format(str(device).replace(NAME, NAME if is_code else "cuda"), spec)

    def reduce(device: torch.device) -> Any:
        name = "cuda" if true_type(device) == NAME else true_type(device)
        return torch.device, (name,) if device.index is None else (name, device.index)

    _C.set_type_attribute(torch.device, "type", property(type_of))
    _C.set_type_attribute(torch.device, "__reduce__", reduce)
    _C.set_type_attribute(torch.device, "__format__", formatted)
    for name in ("__str__", "__repr__"):
        _C.set_type_attribute(torch.device, name, as_text(vars(torch.device)[name]))


def _translate_earlier_devices() -> None:
    """A program may have made a `cuda` device before it called as_cuda()."""
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and name.partition(".")[0] != "torch":
            variables = object.__getattribute__(module, "__dict__")  # a lazy module stays so
            early = {key: value for key, value in variables.items() if type(value) is torch.device}
            variables.update({key: translate(value) for key, value in early.items()})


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

    wrap("type", _with_legacy_types, Tensor)
    wrap("set_default_tensor_type", _with_default_device, torch)
    wrap("cuda", lambda original: functools.wraps(original)(cuda), Tensor)
    wrap("cuda", lambda _: getattr(torch.UntypedStorage, NAME), torch.UntypedStorage)
    for cls in (Tensor, torch.UntypedStorage):
        cls.is_cuda = property(is_cuda)  # type: ignore[assignment]
    # A lazy module's uninitialised parameters allow only listed methods.
    vars(torch.nn.parameter)["UninitializedTensorMixin"]._allowed_methods.append(Tensor.cuda)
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


def _with_default_device(original: Callable[[Any], None]) -> Callable[[Any], None]:
    on_device = False

    @functools.wraps(original)
    def choose(kind: Any) -> None:
        nonlocal on_device
        if isinstance(kind, str) and kind.startswith("torch.cuda."):
            kind = getattr(torch.cuda, kind.rpartition(".")[2])
        is_ours = isinstance(kind, _LegacyType)
        original(getattr(torch, kind.__name__) if is_ours else kind)
        if is_ours or on_device:
            torch.set_default_device(NAME if is_ours else None)
        on_device = is_ours

    return choose


def _location_of(storage: Any) -> str | None:
    return f"cuda:{storage.device.index}" if true_type(storage.device) == NAME else None


def _restore(storage: Any, location: str) -> Any:
    own = translate(location)
    return None if own == location else torch.serialization.default_restore_location(storage, own)
