"""Compares the operators that a driver lists with the CPU's, on PyTorch's own samples."""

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    driver = os.environ.get("PINION_DRIVER") or None
    parser.add_argument(
        "--driver", default=driver, required=not driver, help="a built-in name or a library's path"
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
        from . import calls, compare
    except ModuleNotFoundError as error:
        parser.exit(
            2, f"PyTorch's samples need the module {error.name}: pip install {error.name}\n"
        )

    def names(operator: calls.Operator) -> set[str]:
        return {operator.base_name, operator.plain, operator.in_place, operator.out} - {""}

    listed = calls.calls_run()
    if unknown := set(args.operators).difference(*map(names, listed)):
        parser.exit(2, f"The driver {args.driver} does not list {', '.join(sorted(unknown))}\n")
    tallies = {
        each: Tally() for each in listed if not args.operators or names(each) & {*args.operators}
    }

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # the samples are small
    torch.manual_seed(0)
    device = torch.device(_compat.device_type())
    for call in calls.Finder(tallies).calls():
        tally = tallies[call.operator]
        for case in compare.cases_of(call):
            tally.cases += 1
            if difference := compare.difference(case, device):
                tally.differences.append(f"{case}\n    {difference}")

    run = calls.calls_run()
    for operator, tally in sorted(tallies.items(), key=lambda pair: pair[0].name):
        _report(operator.name, tally, run[operator])
    failed = sum(bool(tally.differences) for tally in tallies.values())
    unchecked = sum(not tally.differences and run[each] == 0 for each, tally in tallies.items())
    passed = len(tallies) - failed - unchecked
    print(f"{passed} operators passed, {failed} failed, {unchecked} not checked")
    parser.exit(1 if failed else 0)


def _report(name: str, tally: Tally, run: int) -> None:
    if tally.differences:
        verdict = f"FAILED {len(tally.differences)} of {tally.cases} cases"
    elif run > 0:
        verdict = f"passed {tally.cases} cases; the driver ran {run} calls"
    else:
        reason = (
            "the driver ran none of its calls" if tally.cases else "PyTorch has no sample of it"
        )
        verdict = f"not checked: {reason}"
    print(f"{name:<44} {verdict}")
    for difference in tally.differences[:SHOWN_DIFFERENCES]:
        print(f"  {difference}")
