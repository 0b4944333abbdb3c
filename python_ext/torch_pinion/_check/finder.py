"""Chooses the calls to check: PyTorch's samples, Pinion's own, and variants of the richest."""

import collections
import dataclasses
import heapq
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .._compat import op_db
from . import samples, variants
from .calls import Call, Operator, base_name, describe, watch
from .copies import tensors_in

# Samples come from the OpInfo entries named after an operator, and this many others that call it.
OTHER_ENTRIES = 2
# How many samples of each entry are run to find the operators that it calls.
SURVEYED_SAMPLES = 2
# How many calls of each operator are varied.
VARIED_CALLS = 2


def _varied_dtypes(operator: Operator) -> set[torch.dtype]:
    """One floating and one other dtype. Narrow ones would overflow, or round too much."""
    floating = [t for t in (torch.float32, torch.float64) if t in operator.dtypes]
    whole = [t for t in (torch.int64, torch.int32) if t in operator.dtypes]
    return {*floating[:1], *whole[:1]} or {operator.dtypes[-1]}


def _richness(call: Call) -> tuple[int, int, int]:
    """Optional tensors and distinct sizes give more to vary."""
    tensors = tensors_in(call.inputs)
    sizes = {size for tensor in tensors for size in tensor.shape}
    return 0 not in sizes, len(tensors), min(len(sizes - {1}), 3)


class Finder:
    def __init__(self, operators: Iterable[Operator]) -> None:
        self._operators = list(operators)
        self._by_form = {
            name: each for each in self._operators for name in (each.plain, each.in_place, each.out)
        }
        self._seen: set[tuple[Operator, str, str]] = set()

    def calls(self) -> Iterator[tuple[Operator, Call]]:
        """Yields calls in each supported dtype, skipping repeats of layouts and scalar values."""
        for dtype in sorted({t for each in self._operators for t in each.dtypes}, key=str):
            for call in samples.calls(dtype):
                yield from self._take([call, *self._gradients_of(call)], set(self._operators))
                yield from self._vary(call) if not call.change else ()
        richest: dict[tuple[str, torch.dtype], list[Call]] = collections.defaultdict(list)
        for entry, wanted in self._survey():
            dtypes = {dtype for operator in wanted for dtype in operator.dtypes}
            # A backward call is varied through its forward call, which need not be listed.
            is_backward = any("backward" in operator.name for operator in wanted)
            keeps = self._may_lead_to_one if is_backward else self._by_form.__contains__
            for dtype in sorted(dtypes & entry.supported_dtypes("cpu"), key=str):
                for sample in op_db.samples(entry, dtype):
                    calls, _ = watch(sample, dtype, keeps)
                    yield from self._take(calls, wanted)
                    for call in calls:
                        if "backward" not in call.name:
                            best = [*richest[call.name, dtype], call]
                            richest[call.name, dtype] = heapq.nlargest(
                                VARIED_CALLS, best, _richness
                            )
        for call in itertools.chain.from_iterable(richest.values()):
            yield from self._vary(call)

    def _may_lead_to_one(self, name: str) -> bool:
        return name in self._by_form or op_db.computes(name)

    def _take(self, calls: list[Call], wanted: set[Operator]) -> Iterator[tuple[Operator, Call]]:
        for call in calls:
            operator = self._by_form.get(call.name)
            if operator in wanted and call.dtype in operator.dtypes:
                key = operator, describe(call.inputs), call.change
                if key not in self._seen:
                    self._seen.add(key)
                    yield operator, call

    def _gradients_of(self, call: Call) -> list[Call]:
        def keeps(name: str) -> bool:
            return "backward" in name and name in self._by_form and name != call.name

        # With gradients for its statistics too, group norm would not call its backward operator.
        found, _ = watch(lambda: tensors_in(call.run())[0], call.dtype, keeps)
        found += samples.gradients_of(call)
        return [dataclasses.replace(each, change=call.change) for each in found if keeps(each.name)]

    def _vary(self, call: Call) -> Iterator[tuple[Operator, Call]]:
        found = [call, *self._gradients_of(call)]
        operators = {self._by_form[each.name] for each in found if each.name in self._by_form}
        if wanted := {each for each in operators if call.dtype in _varied_dtypes(each)}:
            for variant in variants.of(call):
                # What the CPU's backward kernels make of NaN is an accident of their code.
                differentiates = len(found) > 1 and "NaN" not in variant.change
                gradients = self._gradients_of(variant) if differentiates else []
                yield from self._take([variant, *gradients], wanted)

    def _survey(self) -> list[tuple[Any, set[Operator]]]:
        """Chooses OpInfo entries, each with the operators whose calls are taken from it."""
        chosen: dict[int, set[Operator]] = collections.defaultdict(set)
        users: dict[Operator, list[tuple[int, int]]] = collections.defaultdict(list)
        for place, entry in enumerate(op_db.ENTRIES):
            name = entry.name.removeprefix("nn.functional.").replace(".", "_")
            for operator in self._operators:
                stem = base_name(operator.name).strip("_").removesuffix("_data")
                if name == stem.removesuffix("_backward").removesuffix("_forward"):
                    chosen[place].add(operator)
            types = [t for t in (torch.float32, torch.int64) if entry.supports_dtype(t, "cpu")]
            for dtype in types[:1]:
                used: dict[Operator, int] = {}
                for sample in itertools.islice(op_db.samples(entry, dtype), SURVEYED_SAMPLES):
                    calls, count = watch(sample, dtype, self._by_form.__contains__)
                    used |= {self._by_form[call.name]: count for call in calls}
                for operator, count in used.items():
                    users[operator].append((count, place))
        for operator, entries in users.items():
            for _, place in sorted(entries)[:OTHER_ENTRIES]:  # those with the fewest calls
                chosen[place].add(operator)
        return [(op_db.ENTRIES[place], wanted) for place, wanted in sorted(chosen.items())]
