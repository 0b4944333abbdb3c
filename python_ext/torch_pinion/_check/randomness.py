"""Checks a random operator, whose numbers need only follow the same distribution as the CPU's."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._compat import op_db
from .calls import Operator

COUNT = 100_003
# A right kernel exceeds either limit less than once in a billion comparisons.
MAX_DISTANCE = 0.015  # between the two empirical distribution functions
MAX_CORRELATION = 0.03  # at any shift

PARAMETERS: dict[str, list[tuple[Any, ...]]] = {
    "bernoulli_": [(0.3,), (0.9,), (0.0,), (1.0,)],
    "cauchy_": [(0.0, 1.0), (3.0, 0.5)],
    "exponential_": [(1.0,), (4.0,)],
    "geometric_": [(0.2,), (0.7,)],
    "log_normal_": [(0.0, 1.0), (1.0, 0.25)],
    "native_dropout": [(0.1, True), (0.75, None)],
    "normal_": [(0.0, 1.0), (-3.0, 0.5)],
    "random_": [(0, 7), (-(2**30), 2**30)],
    "uniform_": [(0.0, 1.0), (-5.0, -1.0)],
}


def differences(operator: Operator, device: torch.device) -> Iterator[tuple[str, str | None]]:
    """Yields each case, with what is wrong in it or None."""
    for dtype in operator.dtypes:
        for parameters in PARAMETERS[operator.base_name]:
            try:
                expected = _draw(operator, dtype, parameters, torch.device("cpu"))
            except RuntimeError:
                continue
            try:
                fault = _fault(operator, dtype, parameters, device, expected)
            except RuntimeError as error:
                fault = f"the device raised: {error}"
            yield f"{operator.name}({dtype}[{COUNT}], {', '.join(map(str, parameters))})", fault


def _draw(operator: Operator, dtype: torch.dtype, parameters: Any, device: torch.device) -> Tensor:
    ones = torch.ones(COUNT, dtype=dtype).to(device)
    drawn = op_db.operator(operator.name)(ones, *parameters)
    if isinstance(drawn, Tensor):
        return drawn.cpu().double()
    output, mask = (Tensor.double(each.cpu()) for each in drawn)
    if not torch.allclose(output * (1 - parameters[0]), mask, atol=0.01):
        raise RuntimeError("the output is not the input times the mask, divided by 1 - p")
    return mask


def _distance(one: Tensor, other: Tensor) -> float:
    places = torch.cat([one, other])
    below = [torch.searchsorted(each.sort().values, places, right=True) for each in (one, other)]
    return (below[0] - below[1]).abs().max().item() / COUNT


def _are_related(one: Tensor, other: Tensor, expected: Tensor) -> bool:
    """Whether the two correlate at any shift, as they do if they share counters."""
    signs = [
        (each > expected.median()).double() - (each < expected.median()).double()
        for each in (one, other)
    ]
    signs = [(each - each.mean()) / each.std().clamp(min=1e-9) for each in signs]
    spectra = [torch.fft.rfft(each, 1 << 18) for each in signs]
    shifts: Tensor = torch.fft.irfft(spectra[0] * spectra[1].conj()) / COUNT
    return shifts[int(one is other) :].abs().max().item() > MAX_CORRELATION


def _fault(
    operator: Operator, dtype: torch.dtype, parameters: Any, device: torch.device, expected: Tensor
) -> str | None:
    module = torch.get_device_module(device)

    def draw(seed: int | None) -> Tensor:
        if seed is not None:
            module.manual_seed(seed)
        return _draw(operator, dtype, parameters, device)

    first, second, again, reseeded = draw(1), draw(None), draw(1), draw(1 + (1 << 32))
    if first.isnan().any() or _distance(first, expected) > MAX_DISTANCE:
        return "its numbers do not follow the CPU's distribution"
    if not first.equal(again):
        return "the same seed and offset gave other numbers"
    if _are_related(first, first, expected):
        return "its numbers repeat or depend on each other"
    if _are_related(first, second, expected):
        return "two calls share numbers. Each owns only its counters from `offset` on"
    if _are_related(first, reseeded, expected):
        return "two seeds give the same numbers. All 64 bits of `seed` count"
    return None
