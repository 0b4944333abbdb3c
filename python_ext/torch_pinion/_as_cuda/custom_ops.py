"""Custom operators: a cuda tensor gets the Python kernel that it would get on a GPU.

The device has dispatch keys of its own, so each kernel for a CUDA key is mirrored at the matching
PrivateUse1 key. An operator's mirrors are rebuilt whenever its Python kernels change.
"""

import functools
import gc
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch._library import custom_ops
from torch.library import Library, fallthrough_kernel

from .names import NAME, translate, wrap

_DEFAULT = "CompositeExplicitAutograd"

# With a kernel at one of these, an operator does not depend on the fallback to its CPU kernel.
_SERVE_THE_DEVICE = {
    "CUDA",
    "PrivateUse1",
    "CompositeImplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
}

_TORCH = Path(torch.__file__).parent


@dataclass(eq=False)
class _Kernel:
    """A user's Python kernel. It is a registration handle of its `Library`."""

    owner: Any  # the C++ side of that Library
    op: str
    key: str
    function: Callable[..., Any]
    with_keyset: bool

    def destroy(self) -> None:
        if self in _kernels[self.op]:  # a destroyed Library may also be finalised
            self.owner.reset()  # a finaliser destroys the handles before it removes the kernels
            _kernels[self.op].remove(self)
            _mirror(self.op)


_kernels: dict[str, list[_Kernel]] = {}  # by operator, oldest first
_mirrors: dict[str, Any] = {}  # by operator, the C++ library that holds its mirrors


def _registered(op: str) -> dict[str, str]:
    """For each key with a kernel, the dispatcher's description, which starts with a file name."""
    dump = torch._C._dispatch_dump(op)
    return dict(re.findall(r"^(\w+)(?:\[alias\])?: (?:registered at )?(.*)", dump, re.MULTILINE))


def _is_users(op: str, key: str) -> bool:
    """Whether the newest kernel at the key is the program's, and matters to a cuda tensor."""
    if op.startswith("pinion::"):
        return False
    if not key.endswith("CUDA"):
        if key not in ("CPU", _DEFAULT) or op.startswith("aten::"):
            return False
        if (definition := custom_ops.OPDEFS.get(op)) is not None:
            module = str(getattr(definition._init_fn, "__module__", None))
            return not module.startswith("torch.") or module == "torch._library.triton"
    # `torch.library` makes a Library on behalf of a caller who passes none.
    site = _registered(op).get(key, "")
    return not site.startswith(f"{_TORCH}/") or site.startswith(
        (f"{_TORCH}/library.py", f"{_TORCH}/_library/", f"{_TORCH}/_custom_op/")
    )


def is_mirrored(op: str) -> bool:
    return op in _mirrors and "PrivateUse1" in _registered(op)


def _unmirror(op: str) -> None:
    if (library := _mirrors.pop(op, None)) is not None:
        library.reset()


def _mirror(op: str) -> None:
    _unmirror(op)
    newest = {kernel.key: kernel for kernel in _kernels.get(op, ())}
    if not newest:
        return
    namespace, name = op.split("::")
    library: Any = torch._C._dispatch_library("IMPL", namespace, "", __file__, 0)
    _mirrors[op] = library
    if not _SERVE_THE_DEVICE & _registered(op).keys():
        # A kernel at both keys tells the race checker and the compiler to use the device's tensors.
        default = newest.get(_DEFAULT)
        for key in ("CUDA", "PrivateUse1"):
            if default is not None:
                library.impl(name, key, default.function, default.with_keyset)
            elif "CPU" in newest and _DEFAULT not in _registered(op):
                library.impl(name, key, functools.partial(_refuse, op), False)
    for key, kernel in newest.items():
        if key.endswith("CUDA"):
            function = kernel.function
            if key == "AutocastCUDA" and function is not fallthrough_kernel:
                function = functools.partial(_below_autocast, function)
            library.impl(name, key.replace("CUDA", "PrivateUse1"), function, kernel.with_keyset)
    if "CUDA" in newest and (definition := custom_ops.OPDEFS.get(op)) is not None:
        # An operator without tensor arguments looks for its device's type in this table.
        functions = definition._backend_fns
        functions.setdefault(NAME, lambda *args, **kwargs: functions["cuda"](*args, **kwargs))


def _refuse(op: str, /, *_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        f"Could not run '{op}' with arguments from the 'CUDA' backend. This could be because the "
        f"operator doesn't exist for this backend. '{op}' is only available for these backends: "
        f"[{', '.join(key for key in _registered(op) if key not in ('CUDA', 'PrivateUse1'))}]."
    )


def _below_autocast(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An autocast kernel excludes CUDA's key and calls its operator, which would recurse."""
    keys = torch.DispatchKeySet(torch.DispatchKey.AutocastPrivateUse1)
    with torch._C._ExcludeDispatchKeyGuard(keys):
        return function(*args, **kwargs)


def _remember(library: Any, op: str, key: str, function: Any, with_keyset: bool) -> None:
    kernel = _Kernel(library.m, op, key, function, with_keyset)
    _kernels.setdefault(op, []).append(kernel)
    library._registration_handles.append(kernel)


def _mirroring(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def impl(self: Library, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        name = op_name.name() if isinstance(op_name, torch._ops.OpOverload) else str(op_name)
        op = f"{self.ns}::{name.split('::')[-1]}"
        _unmirror(op)  # the dispatcher warns about a kernel that replaces another
        try:
            original(self, op_name, fn, dispatch_key, **options)
            if _is_users(op, key := dispatch_key or self.dispatch_key):
                _remember(self, op, key, fn, options.get("with_keyset", False))
        finally:
            _mirror(op)

    return impl


def _call_registered(op: str, key: str, /, *args: Any, **kwargs: Any) -> Any:
    # An alias key has no entry of its own, so the default kernel is found under an unused backend.
    found = getattr(torch.DispatchKey, "PrivateUse3" if key == _DEFAULT else key)
    kernel = torch._C._dispatch_get_computed_kernel_for_dispatch_key(op, found)
    return kernel.call_boxed(*args, **kwargs)


def _libraries() -> list[Library]:
    """PyTorch keeps no list of them, and the collector does not list what `gc.freeze()` took."""

    def listed() -> list[Library]:
        return [each for each in gc.get_objects() if issubclass(type(each), Library)]

    found = listed()
    if gc.get_freeze_count() and torch.library._impls.difference(*(x._op_impls for x in found)):
        gc.unfreeze()
        found = listed()
        gc.freeze()
    return found


def _mirror_earlier_kernels() -> None:
    """A library keeps only the names of its kernels."""
    for library in _libraries():
        for entry in list(library._op_impls) if getattr(library, "m", None) else ():
            namespace, name, key = entry.split("/")
            op = f"{namespace}::{name}"
            if _is_users(op, key):
                function: Callable[..., Any] = functools.partial(_call_registered, op, key)
                if "[ fallthrough" in _registered(op).get(key, ""):
                    function = fallthrough_kernel
                _remember(library, op, key, function, with_keyset=True)
    for op in list(_kernels):
        _mirror(op)


def _casting_on_the_device(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, device_type, dtype: original(value, translate(device_type), dtype)


def _getting_the_devices(original: Callable[..., Any]) -> Callable[..., Any]:
    """An override calls the kernel that it replaces, which must be the device's."""

    @functools.wraps(original)
    def get_kernel(op: Any, dispatch_key: Any) -> Any:
        key = getattr(dispatch_key, "name", dispatch_key)
        name = op.name() if isinstance(op, torch._ops.OpOverload) else str(op)
        # The mirror of a user's kernel would not outlive the next change to the operator.
        is_users = any(kernel.key == key for kernel in _kernels.get(name, ()))
        if key.endswith("CUDA") and not is_users:
            return original(op, key.replace("CUDA", "PrivateUse1"))
        return original(op, dispatch_key)

    return get_kernel


def _keeping_cuda(original: Callable[[str], str]) -> Callable[[str], str]:
    return lambda device_type: "CUDA" if device_type == "cuda" else original(device_type)


def install() -> None:
    wrap("_dispatch_key_for_device", _keeping_cuda, torch._C)
    _mirror_earlier_kernels()
    wrap("impl", _mirroring, Library)
    wrap("_cast", _casting_on_the_device, custom_ops, torch.library)
    wrap("get_kernel", _getting_the_devices, torch.library)
