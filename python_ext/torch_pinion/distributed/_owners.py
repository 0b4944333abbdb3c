"""Which rank holds a key. It is a function of the key alone, and no saved table depends on it."""

import torch
from torch import Tensor

from .. import _C
from .._keys.key_types import BITS, Encoded
from ._exchange import lengths_of


def group_by_owner(keys: Encoded, ranks: int) -> tuple[Encoded, Tensor, list[int]]:
    """A vector of keys in the order of their ranks, the positions taken, and each rank's count."""
    words = _number_words(keys.items) if keys.text is None else _text_words(keys.items, keys.text)
    owners = (_mixed(words) >> 32 & 0xFFFFFFFF) * ranks >> 32
    order = owners.to(torch.int32).argsort(stable=True)
    grouped = Encoded(*_C.take(keys.items, keys.text, order))
    return grouped, order, owners.bincount(minlength=ranks).tolist()


def _mixed(words: Tensor) -> Tensor:
    for factor in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        words = (words ^ (words >> 32 & 0xFFFFFFFF)) * factor
    return words


def _number_words(numbers: Tensor) -> Tensor:
    if numbers.is_floating_point() or numbers.is_complex():
        # Zeros of either sign are one key, as are all NaNs.
        values = numbers.real + 3 * numbers.imag if numbers.is_complex() else numbers
        return (values.double().nan_to_num() + 0.0).view(torch.int64)
    return numbers.view(BITS[numbers.itemsize]).to(torch.int64)


def _text_words(ends: Tensor, text: Tensor) -> Tensor:
    lengths = lengths_of(ends)
    starts = (ends - lengths).repeat_interleave(lengths)
    places = torch.arange(len(starts), device=ends.device) - starts
    terms = _mixed(places << 8 | text[: len(starts)])
    sums = torch.cat([terms.new_zeros(1), terms.cumsum(0)])
    return sums[ends] - sums[ends - lengths]
