"""Finds calls of a driver's operators, by watching PyTorch's own samples run on the CPU."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _C, _compat
from .._compat import op_db
from .copies import CPU, copy_to, tensors_in

# Samples come from the OpInfo entries named after an operator, and this many others that call it.
OTHER_ENTRIES = 2
# How many samples of each entry are run to find the operators that it calls.
SURVEYED_SAMPLES = 2


@dataclass(frozen=True)
class Operator:
    """An operator's overload names (empty for a missing overload) and its supported dtypes."""

    plain: str
    in_place: str
    out: str
    dtypes: tuple[torch.dtype, ...]

    @property
    def name(self) -> str:
        return self.plain or self.out

    @property
    def base_name(self) -> str:
        return self.name.removeprefix("aten::").partition(".")[0]


@dataclass(frozen=True)
class Call:
    operator: Operator
    inputs: dict[str, Any]  # by the names in its schema
    dtype: torch.dtype  # of the sample that made it


def calls_run() -> dict[Operator, int]:
    """How many calls the driver has run, for each operator that it lists."""
    return {
        Operator(each.plain, each.in_place, each.out, tuple(each.dtypes)): each.calls
        for each in _C.listed_operators()
    }


def describe(inputs: dict[str, Any]) -> str:
    def layout(tensor: Tensor) -> Any:
        strides = "" if tensor.is_contiguous() else f" with strides {list(tensor.stride())}"
        return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{strides}"

    shown = _compat.replace_tensors(Tensor, layout, inputs)
    return ", ".join(f"{name}={value}" for name, value in shown.items())


class Finder:
    def __init__(self, operators: Iterable[Operator]) -> None:
        self._operators = list(operators)
        self._by_form = {
            name: each for each in self._operators for name in (each.plain, each.in_place, each.out)
        }
        self._entries = self._survey()

    def calls(self) -> Iterator[Call]:
        """Yields calls in each supported dtype, skipping repeats of layouts and scalar values."""
        seen = set()
        for entry, wanted in self._entries:
            dtypes = {dtype for operator in wanted for dtype in operator.dtypes}
            for dtype in sorted(dtypes & entry.supported_dtypes("cpu"), key=str):
                for sample in op_db.samples(entry, dtype):
                    for call in self._watch(sample, dtype)[0]:
                        key = call.operator, describe(call.inputs)
                        if call.operator in wanted and key not in seen:
                            seen.add(key)
                            yield call

    def _survey(self) -> list[tuple[Any, set[Operator]]]:
        """Chooses OpInfo entries, each with the operators whose calls are taken from it."""
        chosen: dict[int, set[Operator]] = collections.defaultdict(set)
        users: dict[Operator, list[tuple[int, int]]] = collections.defaultdict(list)
        for place, entry in enumerate(op_db.ENTRIES):
            name = entry.name.removeprefix("nn.functional.").replace(".", "_")
            for operator in self._operators:
                stem = operator.base_name.strip("_").removesuffix("_data")
                if name == stem.removesuffix("_backward").removesuffix("_forward"):
                    chosen[place].add(operator)
            types = [t for t in (torch.float32, torch.int64) if entry.supports_dtype(t, "cpu")]
            for dtype in types[:1]:
                used: dict[Operator, int] = {}
                for sample in itertools.islice(op_db.samples(entry, dtype), SURVEYED_SAMPLES):
                    calls, count = self._watch(sample, dtype)
                    used |= {call.operator: count for call in calls}
                for operator, count in used.items():
                    users[operator].append((count, place))
        for operator, entries in users.items():
            for _, place in sorted(entries)[:OTHER_ENTRIES]:  # those with the fewest calls
                chosen[place].add(operator)
        return [(op_db.ENTRIES[place], wanted) for place, wanted in sorted(chosen.items())]

    def _watch(self, sample: Callable[[], Any], dtype: torch.dtype) -> tuple[list[Call], int]:
        """Runs a sample and its backward. Returns listed operators' calls, and the total count."""
        calls: list[Call] = []
        count = itertools.count()

        def see(name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            next(count)
            if name.startswith("aten::arange"):  # the watcher never sees its inner out= call
                name, args = "aten::arange.start_out", (0, *args) if len(args) == 1 else args
                op, kwargs = op_db.operator(name), {"step": kwargs.get("step", 1)}
            if name in self._by_form:
                names = op_db.argument_names(op)
                given = {key: kwargs[key] for key in names if key in kwargs}
                inputs = given | dict(zip(names, args, strict=False))
                if all(t.layout == torch.strided and t.is_cpu for t in tensors_in(inputs)):
                    kept = copy_to(_compat.replace_tensors(Tensor, Tensor.detach, inputs), CPU)
                    calls.append(Call(self._by_form[name], kept, dtype))

        # The CPU rejects some samples, including many that have a scalar in place of a tensor.
        with contextlib.suppress(Exception), op_db.Watcher(see):
            results = [tensor for tensor in tensors_in(sample()) if tensor.requires_grad]
            torch.autograd.backward(results, [torch.rand_like(tensor) for tensor in results])
        return calls, next(count)
