"""PyTorch's database of operators and their samples, and a view of the ATen calls that they make.

Importing the database takes seconds and changes global settings, so only `check-operators` does.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo
from torch.utils._python_dispatch import TorchDispatchMode

ENTRIES: list[Any] = op_db


def samples(entry: Any, dtype: torch.dtype) -> Iterator[Callable[[], Any]]:
    """Calls of the entry on the CPU. Their tensors require gradients where they can."""
    backward = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    # entry.sample_inputs() would inspect the whole call stack, which takes most of the time.
    for sample in entry.sample_inputs_func(
        entry, "cpu", dtype, requires_grad=backward and dtype.is_floating_point
    ):
        calls = [(sample.input, *sample.args)]
        if isinstance(entry, BinaryUfuncInfo):  # the database has few samples with numbers
            calls += [(sample.input, 2), (sample.input, 0.3), (3, sample.input)]
        for args in calls:
            yield lambda args=args, kwargs=sample.kwargs: entry(*args, **kwargs)  # type: ignore[misc]


class Watcher(TorchDispatchMode):
    """Calls `see(name, op, args, kwargs)` before each operator."""

    def __init__(self, see: Callable[[str, Any, tuple[Any, ...], dict[str, Any]], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._see = see

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._see(op.name(), op, args, kwargs or {})
        return op(*args, **(kwargs or {}))


def operator(name: str) -> Any:
    """By a name such as "aten::add.Tensor"."""
    base, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, base), overload or "default")


def argument_names(op: Any, *, outs: bool = False) -> list[str]:
    """The names of the operator's inputs, or with `outs`, of its out= arguments."""
    return [argument.name for argument in op._schema.arguments if argument.is_out == outs]


def argument_types(op: Any) -> dict[str, str]:
    """Each input's type, such as "Optional[Tensor]", "List[int]" or "number"."""
    types = {each.name: str(each.real_type) for each in op._schema.arguments if not each.is_out}
    return {name: kind.replace("SymInt", "int") for name, kind in types.items()}


def defaults(op: Any) -> dict[str, Any]:
    return {
        each.name: each.default_value for each in op._schema.arguments if each.has_default_value()
    }


@functools.cache
def computes(name: str) -> bool:
    """Whether the operator makes new tensors from tensors."""
    schema = operator(name)._schema if name.startswith("aten::") else None
    return (
        schema is not None
        and any(str(each.type) == "Tensor" for each in schema.arguments)
        and not any(each.alias_info for each in schema.returns)
    )
