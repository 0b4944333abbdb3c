"""The rank that owns a key depends on the key's value alone."""

import random

import numpy as np
import pytest
import torch
from torch_pinion._keys.encoding import as_keys

pytestmark = pytest.mark.setups("unregistered")

RANKS = 1000


def owners(keys):
    encoded, key_type = as_keys(keys)
    return encoded.native.owners(key_type.kind, RANKS).tolist()


def mixed(word):
    for factor in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        word = (word % 2**64 ^ word % 2**64 >> 32) * factor % 2**64
    return word


def released_owner(key):
    if isinstance(key, bytes):
        key = sum(mixed(place << 8 | byte) for place, byte in enumerate(key))
    return (mixed(key) >> 32) * RANKS >> 32


def test_int64_and_text_keep_the_owners_of_the_first_release():
    rng = random.Random(0)
    numbers = [rng.randrange(-(2**63), 2**63) >> rng.randrange(64) for _ in range(300)]
    texts = [rng.randbytes(rng.randrange(40)) for _ in range(300)]
    for keys in (numbers, texts):
        assert owners(keys) == [released_owner(key) for key in keys]
    assert owners(["é"]) == [released_owner("é".encode())]


@pytest.mark.parametrize(
    ("numbers", "dtypes"),
    [
        ([0, 1], "? i1 f2 c8"),
        ([200, 128], "u1 i2 f2 f4"),
        ([2**31, 2**32 - 256], "u4 i8 u8 f4 c8"),
        ([-1, -128], "i1 i8 f8"),
        ([2**63, 2**64 - 2**40], "u8 f4 f8"),
        ([0.5, -np.inf, np.nan], "f2 f4 f8 c8"),
    ],
)
def test_the_dtype_does_not_matter(numbers, dtypes):
    assert len({tuple(owners(np.array(numbers, dtype))) for dtype in dtypes.split()}) == 1
    assert owners(torch.tensor([-0.0])) == owners([0])


def test_the_time_unit_does_not_matter_and_times_are_spread():
    weeks = np.arange(-2000, 2000).astype("m8[W]")
    assert len({tuple(owners(weeks.astype(f"m8[{unit}]"))) for unit in ["W", "D", "s", "ns"]}) == 1
    seconds = np.arange(-9, 9)
    assert owners(seconds.view("m8[s]")) == owners((seconds * 10**18).view("m8[as]"))
    assert len(set(owners(weeks))) > 0.9 * RANKS
