"""Runs one call in each form and layout, on the CPU and on the device."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _C, _compat
from .._compat import op_db
from .calls import Call, Inputs, Operator, describe
from .copies import CPU, copy_to, spread, tensors_in
from .variants import INDEX_NAMES

# Used as both rtol and atol. They allow for sums in any order.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
SPECIAL_VALUES = (math.nan, math.inf, -math.inf, 0.0)


@dataclass(frozen=True)
class Case:
    form: str  # the overload's name
    inputs: Inputs
    note: str = ""
    # Some CPU kernels ignore strides, so the CPU always gets the inputs as they are, and no `out`.
    strided: bool = False
    plain: str = ""  # the overload that the CPU runs, if `form` is an out= one
    must_raise: bool = False  # only a call that the CPU rejects counts. Otherwise, only the others
    scaled: bool = False  # the absolute tolerance grows with the largest expected value

    def on_cpu(self, in_float64: bool = False) -> tuple[list[Tensor], Inputs]:
        """The results, and the arguments as the call has left them."""

        def own(tensor: Tensor) -> Tensor:
            widens = in_float64 and tensor.is_floating_point()
            return tensor.double() if widens else (tensor.clone() if self.strided else tensor)

        inputs = _compat.replace_tensors(Tensor, own, copy_to(self.inputs, CPU))
        # In PyTorch 2.11, oneDNN's gelu turns infinity into NaN, which ATen's own does not.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return _run(self.plain or self.form, inputs)

    def arguments(self, results: list[Tensor]) -> Inputs:
        arguments: Inputs = self.inputs
        if self.plain:
            names = op_db.argument_names(op_db.operator(self.form), outs=True)
            arguments = arguments | dict(zip(names, map(torch.ones_like, results), strict=True))
        return _compat.replace_tensors(Tensor, spread, arguments) if self.strided else arguments

    def __str__(self) -> str:
        return f"{self.form}({describe(self.inputs)}){self.note}{', strided' * self.strided}"


def _run(form: str, arguments: Inputs) -> tuple[list[Tensor], Inputs]:
    results = op_db.operator(form)(**arguments)
    if "output_mask" in arguments:  # the CPU computes some gradients that are not asked for
        results = [each for each, on in zip(results, arguments["output_mask"], strict=True) if on]
    return tensors_in(results), arguments


def cases_of(operator: Operator, call: Call) -> Iterator[Case]:
    inputs = _compat.replace_tensors(Tensor, Tensor.detach, call.inputs)
    first = operator.plain or operator.in_place
    if not first:
        yield Case(operator.out, inputs | {"out": torch.empty(0, dtype=call.dtype)}, call.change)
        return
    if call.change:
        yield Case(first, inputs, call.change, scaled=True)
        return
    in_place = operator.in_place if tensors_in(inputs.get("self")) else ""
    for form in filter(None, (operator.plain, in_place)):
        yield Case(form, inputs)
        yield Case(form, inputs, strided=True)
    if operator.out:
        yield Case(operator.out, inputs, strided=True, plain=first)
    if torch.Tag.pointwise in op_db.operator(first).tags:
        for name, value in inputs.items():
            if isinstance(value, Tensor) and value.is_floating_point():
                special = {name: _starting_with(value, SPECIAL_VALUES)}
                yield Case(first, inputs | special, f", with NaN and infinities in {name}")
    if "_backward" not in operator.base_name:  # their indices come from a forward pass
        for name in inputs.keys() & INDEX_NAMES:
            if any(t.dtype == torch.int64 and t.numel() > 0 for t in tensors_in(inputs[name])):
                ends = inputs["self"].shape if "self" in inputs else ()
                for index in sorted({1 << 32, -(1 << 32), -1, *ends}):
                    start = functools.partial(_starting_with, values=(index,))
                    wrong = {name: _compat.replace_tensors(Tensor, start, inputs[name])}
                    yield Case(first, inputs | wrong, f", with {index} in {name}", must_raise=True)


def _starting_with(tensor: Tensor, values: tuple[float, ...]) -> Tensor:
    changed = tensor.clone(memory_format=torch.contiguous_format)
    count = min(len(values), changed.numel())
    changed.view(-1)[:count] = torch.tensor(values[:count]).to(changed.dtype)
    return changed


def _kernels_run() -> int:
    return sum(each.calls for each in _C.listed_operators())


def difference(case: Case, device: torch.device) -> str | None:
    """Describes how the device's result differs from the CPU's. None if they agree."""
    try:
        expected, after = case.on_cpu()
    except Exception:
        if not case.must_raise:
            return None
        try:
            _run(case.form, copy_to(case.inputs, device))
        except Exception as error:
            return f"the device raised: {error}" if "the kernel of" in str(error) else None
        return "the CPU raised an error, and the device did not"
    if case.must_raise:
        return None
    given = case.arguments(expected)
    try:
        actual, arguments = _run(case.form, copy_to(given, device))
    except Exception as error:
        try:
            _run(case.form, copy_to(given, CPU))
        except Exception:  # a staged call meets the faults of the CPU's out= kernels
            return None
        return f"the device raised: {error}"
    actual += tensors_in({name: arguments[name] for name in after})
    expected += tensors_in(after)
    fault = _mismatch(actual, expected, expected, case.scaled)
    if fault:
        with contextlib.suppress(RuntimeError):
            fault = _mismatch(actual, expected, tensors_in(case.on_cpu(True)), case.scaled)
    if not fault and case.strided and not all(map(_has_clean_gaps, tensors_in(arguments))):
        fault = "it wrote between the elements of a strided tensor"
    if fault:
        before = _kernels_run()
        _run(case.form, copy_to(given, device))
        return fault if _kernels_run() > before else None  # or the fallback is at fault
    return None


def _has_clean_gaps(tensor: Tensor) -> bool:
    """For a tensor that spread() has laid out."""
    return not tensor.as_strided((2 * tensor.numel(),), (1,), 0).cpu()[::2].any()


def _largest(tensor: Tensor) -> float:
    return tensor.nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() > 0 else 0


def _mismatch(
    actual: list[Tensor], expected: list[Tensor], exact: list[Tensor], scaled: bool
) -> str | None:
    """Where a call is ill-conditioned, a kernel may err a few times as much as the CPU does."""
    if len(actual) != len(expected):
        return "it has other results than on the CPU"
    # A result may be rounded through a narrower input's dtype, as a norm's statistics are.
    narrowest = max((TOLERANCES.get(each.dtype, 0) for each in expected), default=0)
    for place, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        ours = ours.cpu()
        if ours.dtype == theirs.dtype and ours.equal(theirs):
            continue
        rtol = atol = narrowest if theirs.is_floating_point() else 0
        if atol:
            atol *= max(1, _largest(theirs)) if scaled else 1
            atol += 4 * _largest(theirs.double() - exact[place])
        try:
            torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            return f"tensor {place} of its results and arguments: {' '.join(str(error).split())}"
    return None
