"""Runs one call in each form and layout, on the CPU and on the device."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._compat import op_db
from .calls import Call, calls_run, describe
from .copies import CPU, copy_to, spread, tensors_in

# Used as both rtol and atol. They allow for sums in any order.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
SPECIAL_VALUES = (math.nan, math.inf, -math.inf, 0.0)
INDEX_NAMES = ("index", "indices", "target")


@dataclass(frozen=True)
class Case:
    form: str  # the overload's name
    arguments: dict[str, Any]
    note: str = ""
    must_raise: bool = False  # if the CPU raises. Otherwise a call that the CPU rejects is skipped
    # The expected outputs of an out= overload, as some CPU kernels ignore the strides of `out`.
    written: dict[str, Tensor] | None = None

    def run(self, device: torch.device) -> list[Tensor]:
        """The results, and then the arguments as the call has left them."""
        if device == CPU and self.written is not None:
            return tensors_in((self.written, self.arguments | self.written))
        arguments = copy_to(self.arguments, device)
        # In PyTorch 2.11, oneDNN's gelu turns infinity into NaN, which ATen's own does not.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            results = op_db.operator(self.form)(**arguments)
        return [tensor.cpu() for tensor in tensors_in((results, arguments))]

    def __str__(self) -> str:
        return f"{self.form}({describe(self.arguments)}){self.note}"


def cases_of(call: Call) -> Iterator[Case]:
    operator, inputs = call.operator, call.inputs
    if not operator.plain:
        yield Case(operator.out, inputs | {"out": torch.empty(0, dtype=call.dtype)})
        return
    strided = _compat.replace_tensors(Tensor, spread, inputs)
    in_place = operator.in_place if isinstance(inputs.get("self"), Tensor) else ""
    for form in filter(None, (operator.plain, in_place)):
        yield Case(form, inputs)
        yield Case(form, strided)
    if operator.out:
        try:
            results = tensors_in(op_db.operator(operator.plain)(**copy_to(inputs, CPU)))
        except Exception:
            return
        names = op_db.argument_names(op_db.operator(operator.out), outs=True)
        written = dict(zip(names, results, strict=True))
        outs = {name: spread(torch.ones_like(result)) for name, result in written.items()}
        yield Case(operator.out, inputs | outs, written=written)
    if torch.Tag.pointwise in op_db.operator(operator.plain).tags:
        for name, value in inputs.items():
            if isinstance(value, Tensor) and value.is_floating_point():
                special = {name: _starting_with(value, SPECIAL_VALUES)}
                yield Case(operator.plain, inputs | special, f", with NaN and infinities in {name}")
    if not operator.base_name.endswith("_backward"):  # their indices come from a forward pass
        for name in inputs.keys() & INDEX_NAMES:
            if any(t.dtype == torch.int64 and t.numel() > 0 for t in tensors_in(inputs[name])):
                for index in (1 << 32, -(1 << 32)):
                    start = functools.partial(_starting_with, values=(index,))
                    wrong = {name: _compat.replace_tensors(Tensor, start, inputs[name])}
                    yield Case(operator.plain, inputs | wrong, f", with {index} in {name}", True)


def _starting_with(tensor: Tensor, values: tuple[float, ...]) -> Tensor:
    changed = tensor.clone(memory_format=torch.contiguous_format)
    count = min(len(values), changed.numel())
    changed.view(-1)[:count] = torch.tensor(values[:count]).to(changed.dtype)
    return changed


def difference(case: Case, device: torch.device) -> str | None:
    """Describes how the device's result differs from the CPU's. None if they agree."""
    try:
        expected = case.run(CPU)
    except Exception:
        if not case.must_raise:
            return None
        expected = None
    try:
        actual = case.run(device)
    except Exception as error:
        return None if expected is None else f"the device raised: {error}"
    if expected is None:
        return "the CPU raised an error, and the device did not"
    for place, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        tolerance = TOLERANCES.get(theirs.dtype, 0)
        try:
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
        except AssertionError as error:
            before = calls_run()
            case.run(device)
            if calls_run() == before:  # it ran in the fallback, so the driver is not at fault
                return None
            return f"tensor {place} of its results and arguments: {' '.join(str(error).split())}"
    return None
