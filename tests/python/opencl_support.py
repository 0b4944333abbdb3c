"""Runs a function on the opencl driver and on the CPU."""

from collections import Counter

import torch
import torch_pinion as pinion
from support import assert_same
from torch.utils._pytree import tree_map_only


def staged():
    return Counter(pinion.fallback_counts())


def calls_run():
    return sum(operator.calls for operator in pinion._C.listed_operators())


def both(function, *arguments):
    """The device's result, for which no call may be staged, and the CPU's."""
    moved = tree_map_only(torch.Tensor, lambda tensor: tensor.to("pinion"), arguments)
    before = staged()
    actual = function(*moved)
    assert staged() == before
    return actual, function(*arguments)


def check_equal(function, *arguments):
    assert_same(*both(function, *arguments))


def check_close(function, *arguments, **tolerances):
    actual, expected = both(function, *arguments)
    torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False, **tolerances)


def whole(*sizes, dtype=torch.float32):
    """Sums of these are exact in any order."""
    return torch.randint(-9, 10, sizes).to(dtype)
