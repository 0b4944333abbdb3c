"""PyTorch's own databases of operators and modules, on the device against the CPU.

Importing those changes global settings, so these tests get a process of their own.
"""

import collections
import itertools
import re
import zlib

import pytest
import torch
from comparison import Difference, compare
from exceptions import DIFFERENCES, REFUSED_BY_THE_CPU
from torch_pinion import _C

QUICK_SHARE = 16
QUICK_SAMPLES = 3


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="every entry and sample, not a few")


def pytest_collection_modifyitems(config, items):
    def entry(item):
        return item.callspec.params["name"]

    if not config.option.full:
        items[:] = [item for item in items if zlib.crc32(entry(item).encode()) % QUICK_SHARE == 0]
    for item in items:
        if reason := DIFFERENCES.get(item.name):
            item.add_marker(pytest.mark.xfail(reason=reason, raises=Difference, strict=True))


@pytest.fixture
def check(request):
    """Compares the samples on the CPU and on the device."""
    name = request.node.name
    refusals = [text for test, text in REFUSED_BY_THE_CPU.items() if re.fullmatch(test, name)]
    limit = None if request.config.option.full or name in DIFFERENCES else QUICK_SAMPLES
    may_round = bool(_C.listed_operators()) and name not in DIFFERENCES

    def check(run, cases, anywhere=False):
        cases = list(itertools.islice(cases, limit))
        assert cases, "no sample applies"
        if refusals:
            for case in cases:
                with pytest.raises(Exception, match=refusals[0]):
                    run(case, torch.device("cpu"))
            pytest.skip("the CPU refuses every sample")
        assert sum(compare(run, case, anywhere, may_round) for case in cases) > 0, (
            "nothing was compared"
        )

    return check


def pytest_terminal_summary(terminalreporter):
    counts = collections.defaultdict(collections.Counter)
    for outcome in ("passed", "failed", "xfailed"):
        for report in terminalreporter.stats.get(outcome, []):
            check = report.nodeid.partition("::test_")[2].partition("[")[0]
            counts[check][outcome == "passed"] += 1
    for check, count in counts.items():
        total = count.total()
        terminalreporter.line(f"{check:<24}{count[True]} of {total}, {count[True] / total:.1%}")
