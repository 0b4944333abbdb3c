"""Compares the operators that a driver lists with the CPU's, on PyTorch's samples and more."""

import argparse
import os
import warnings
from dataclasses import dataclass, field

import torch

from .. import _C, _compat
from .._device.register import register

SHOWN_DIFFERENCES = 3


@dataclass
class Tally:
    cases: int = 0
    differences: list[str] = field(default_factory=list)

    def add(self, case: object, difference: str | None) -> None:
        self.cases += 1
        if difference:
            self.differences.append(f"{case}\n    {difference}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    driver = os.environ.get("PINION_DRIVER") or None
    parser.add_argument(
        "--driver", default=driver, required=not driver, help="a driver's name or a library's path"
    )
    parser.add_argument(
        "--parts",
        action="store_true",
        help="check the operators that run from the driver's instead",
    )
    parser.add_argument(
        "operators",
        nargs="*",
        metavar="OPERATOR",
        help="such as add or aten::add.Tensor; by default all",
    )


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    try:
        register(args.driver)
    except (RuntimeError, ValueError) as error:
        parser.exit(2, f"{error}\n")
    if not _C.listed_operators():
        parser.exit(
            0, f"The driver {args.driver} lists no operators, so there is nothing to check\n"
        )
    try:
        from . import calls, compare, finder, randomness
    except ModuleNotFoundError as error:
        parser.exit(
            2, f"PyTorch's samples need the module {error.name}: pip install {error.name}\n"
        )

    def names(operator: calls.Operator) -> set[str]:
        return {operator.base_name, operator.plain, operator.in_place, operator.out} - {""}

    operators = _C.operators_with_parts if args.parts else _C.listed_operators
    listed = calls.calls_run(operators())
    if unknown := set(args.operators).difference(*map(names, listed)):
        parser.exit(2, f"The driver {args.driver} does not list {', '.join(sorted(unknown))}\n")
    tallies = {
        each: Tally() for each in listed if not args.operators or names(each) & {*args.operators}
    }

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # the samples are small
    torch.manual_seed(0)
    device = torch.device(_compat.device_type())
    _C.guard_kernels()
    random = [each for each in tallies if each.base_name in randomness.PARAMETERS]
    for operator in random:
        for case, difference in randomness.differences(operator, device):
            tallies[operator].add(case, difference)
    for operator, call in finder.Finder(each for each in tallies if each not in random).calls():
        for each in compare.cases_of(operator, call):
            tallies[operator].add(each, compare.difference(each, device))

    run = {each: count for each, count in calls.calls_run(operators()).items() if each in tallies}
    run = {each: count if tallies[each].cases else 0 for each, count in run.items()}
    lacking = {each.plain or each.in_place: each.lacks for each in operators()}
    for name, part in lacking.items():  # some of PyTorch's rules only call the operator again
        if calls.base_name(part).rstrip("_") == calls.base_name(name):
            lacking[name] = ""
    if args.parts and not args.operators:  # the others are listed, or have no sample
        tallies = {each: tallies[each] for each in tallies if run[each] or lacking[each.name]}
    for operator, tally in sorted(tallies.items(), key=lambda pair: pair[0].name):
        _report(operator.name, tally, run[operator], lacking.get(operator.name, ""))
    for name in _C.unknown_operators():
        print(f"{name:<44} left out: this PyTorch or Pinion does not know it")
    failed = sum(bool(tally.differences) for tally in tallies.values())
    unchecked = sum(not tally.differences and run[each] == 0 for each, tally in tallies.items())
    passed = len(tallies) - failed - unchecked
    print(f"{passed} operators passed, {failed} failed, {unchecked} not checked")
    parser.exit(1 if failed else 0)


def _report(name: str, tally: Tally, run: int, lacks: str) -> None:
    if tally.differences:
        verdict = f"FAILED {len(tally.differences)} of {tally.cases} cases"
    elif run > 0:
        verdict = f"passed {tally.cases} cases; the driver ran {run} calls"
    elif lacks:
        verdict = f"not checked: it is staged for want of {lacks}"
    else:
        reason = (
            "the driver ran none of its calls" if tally.cases else "PyTorch has no sample of it"
        )
        verdict = f"not checked: {reason}"
    print(f"{name:<44} {verdict}")
    for difference in tally.differences[:SHOWN_DIFFERENCES]:
        print(f"  {difference}")
