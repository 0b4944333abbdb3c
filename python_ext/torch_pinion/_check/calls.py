"""A driver's operators, and their calls, which are found by watching code run on the CPU."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _C, _compat
from .._compat import base_name as base_name
from .._compat import op_db
from .copies import CPU, copy_to, tensors_in

Inputs = dict[str, Any]  # by the names in the operator's schema


@dataclass(frozen=True)
class Operator:
    """An operator's overload names (empty for a missing overload) and its supported dtypes."""

    plain: str
    in_place: str
    out: str
    dtypes: tuple[torch.dtype, ...]

    @property
    def name(self) -> str:
        return self.plain or self.in_place or self.out

    @property
    def base_name(self) -> str:
        return base_name(self.name)


@dataclass(frozen=True)
class Call:
    name: str  # of any overload
    inputs: Inputs
    dtype: torch.dtype  # of the sample that made it
    change: str = ""  # how it differs from that sample

    def run(self) -> Any:
        return op_db.operator(self.name)(**copy_to(self.inputs, CPU))


def calls_run(listed: Iterable[_C.ListedOperator]) -> dict[Operator, int]:
    return {
        Operator(each.plain, each.in_place, each.out, tuple(each.dtypes)): each.calls
        for each in listed
    }


def describe(inputs: Inputs) -> str:
    def layout(tensor: Tensor) -> Any:
        strides = "" if tensor.is_contiguous() else f" with strides {list(tensor.stride())}"
        return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{strides}"

    shown = _compat.replace_tensors(Tensor, layout, inputs)
    return ", ".join(f"{name}={value}" for name, value in shown.items())


def watch(
    sample: Callable[[], Any], dtype: torch.dtype, keeps: Callable[[str], bool]
) -> tuple[list[Call], int]:
    """Runs a sample and its backward pass. Returns the calls that it keeps, and the total count."""
    calls: list[Call] = []
    count = itertools.count()

    def see(name: str, op: Any, args: tuple[Any, ...], kwargs: Inputs) -> None:
        next(count)
        if name.startswith("aten::arange"):  # the watcher never sees its inner out= call
            name, args = "aten::arange.start_out", (0, *args) if len(args) == 1 else args
            op, kwargs = op_db.operator(name), {"step": kwargs.get("step", 1)}
        if keeps(name):
            names = op_db.argument_names(op)
            given = {key: kwargs[key] for key in names if key in kwargs}
            inputs = dict(zip(names, args, strict=False)) | given
            if all(t.layout == torch.strided and t.is_cpu for t in tensors_in(inputs)):
                calls.append(Call(name, copy_to(inputs, CPU), dtype))

    # The CPU rejects some samples, including many that have a scalar in place of a tensor.
    with contextlib.suppress(Exception), op_db.Watcher(see):
        results = [tensor for tensor in tensors_in(sample()) if tensor.requires_grad]
        torch.autograd.backward(results, [torch.rand_like(tensor) for tensor in results])
    return calls, next(count)
