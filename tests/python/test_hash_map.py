import random
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from support import assert_same
from torch_pinion import HashMap

pytestmark = pytest.mark.tables

INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]


def edge_numbers(dtype):
    info = torch.iinfo(dtype)
    edges = {
        sign * 2**bits + step
        for sign in (1, -1)
        for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64)
        for step in (-1, 0)
    }
    return sorted(number for number in edges if info.min <= number <= info.max)


def expected_rows(keys, queries):
    model = {key: row for row, key in enumerate(keys)}
    return [model.get(query, -1) for query in queries]


def test_random_tables_agree_with_dict(device, threads):
    rng = random.Random(threads)
    for size in (0, 1, 7, 1000, 60_000):
        bits = rng.choice([20, 64])
        numbers = [rng.getrandbits(bits) - 2 ** (bits - 1) for _ in range(2 * size + 1)]
        keys = list(dict.fromkeys(numbers[:size]))
        rng.shuffle(numbers)
        table = HashMap(keys, device=device)
        assert table.find(numbers).tolist() == expected_rows(keys, numbers)
        assert table.keys().tolist() == list(table) == keys


@pytest.mark.setups("host")
def test_parallel_builds_of_a_million_keys_lose_none(threads):
    keys = torch.randperm(1_000_000) * 0x1234567
    for _ in range(8):
        assert HashMap(keys).find(keys).equal(torch.arange(len(keys)))


@pytest.mark.parametrize("key_dtype", INTEGERS)
def test_numbers_compare_by_value_whatever_their_dtype(device, key_dtype):
    keys = edge_numbers(key_dtype)
    table = HashMap(torch.tensor(keys, dtype=key_dtype), device=device)
    assert (table.dtype, table.device) == (key_dtype, device)
    floats = [0.0, -0.0, 0.5, 1.0, -1.0, 128.0, 2.0**63, -(2.0**63), 2.0**64, np.inf, np.nan]
    queries = [torch.tensor(edge_numbers(dtype), dtype=dtype) for dtype in INTEGERS]
    queries += [torch.tensor(floats, dtype=dtype) for dtype in (torch.float16, torch.float64)]
    for query in [*queries, torch.tensor([True, False])]:
        assert table.find(query.to(device)).tolist() == expected_rows(keys, query.tolist())
    mixed = [*keys, -1, 2**64 - 1, 2**64, -(2**63) - 1, 10**400, None, *floats]
    assert table.find(mixed).tolist() == expected_rows(keys, mixed)


BIG = [2**62 + 1, 5, 2**62 + 3]


@pytest.mark.parametrize(
    "make",
    [
        lambda: tuple(BIG),
        lambda: iter(BIG),
        lambda: dict.fromkeys(BIG).keys(),
        lambda: np.array(BIG[::-1])[::-1],
        lambda: np.array(BIG, dtype=">i8"),
        lambda: np.array(BIG, dtype=np.ulonglong),
        lambda: np.array(BIG, dtype=object),
        lambda: np.broadcast_to(np.array(BIG), (3,)),
        lambda: torch.tensor(BIG).repeat_interleave(2)[::2],
        lambda: pd.Series(BIG, index=[7, 3, 1], dtype="Int64"),
        lambda: pa.chunked_array([BIG[:1], BIG[1:]]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_keys_and_queries_come_in_many_containers(make):
    table = HashMap(make())
    assert list(table) == BIG
    assert table.find(make()).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "data",
    [
        [BIG[2], None],
        pd.Series([BIG[2], None], dtype="Int64"),
        pa.array([BIG[2], None]),
        np.ma.array([BIG[2], 5], mask=[False, True]),
    ],
)
def test_a_null_misses_as_a_query_and_is_refused_as_a_key(data):
    assert HashMap(BIG).find(data).tolist() == [2, -1]
    with pytest.raises(ValueError, match=r"null.*position 1"):
        HashMap(data)


def test_results_have_the_querys_shape(device):
    table = HashMap([10, 20], device=device)
    query = torch.tensor([[10, 0, 20], [20, 20, 5]]).t()
    assert_same(table.find(query), torch.tensor([[0, 1], [-1, 1], [1, -1]]))
    assert_same(table.contains(query), query >= 10)
    assert table.find(20).shape == ()
    assert table.find([]).shape == (0,)
    assert table.find([10]).device == device


def test_single_keys_behave_as_in_a_dict(device):
    table = HashMap([10, 20], device=device)
    assert (len(table), table[20], table.get(5), table.get(5, "none")) == (2, 1, None, "none")
    assert 10 in table
    assert 5 not in table
    assert list(table.items()) == [(10, 0), (20, 1)]
    with pytest.raises(KeyError, match="5"):
        table[5]
    with pytest.raises(TypeError, match="one key"):
        table[[10, 20]]


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ([10, 20, 10, 20], ValueError, "10 is at positions 0 and 2"),
        ([2**64 - 1] * 2, ValueError, f"{2**64 - 1} is at positions 0 and 1"),
        ([-1, 2**63], ValueError, "int64 or all fit uint64"),
        ([[1, 2]], ValueError, "one-dimensional"),
        (3, ValueError, "one-dimensional"),
        ([0.0, 1.5, -0.0], ValueError, r"-0\.0 is at positions 0 and 2"),
        ([np.nan, -np.nan], ValueError, "nan is at positions 0 and 1"),
        (["é", "b", "é"], ValueError, "'é' is at positions 0 and 2"),
        (np.array(["2020", "2020"], "M8[D]"), ValueError, "2020-01-01 is at positions 0 and 1"),
        ([uuid.UUID(int=1)] * 2, ValueError, "-000000000001 is at positions 0 and 1"),
        ([2**60 + 1, 0.5], ValueError, "must all fit"),
        ([2**64], ValueError, "must all fit"),
        ([10**400], ValueError, "does not fit"),
        ([[1], [2, 3]], ValueError, "same length"),
        (torch.zeros(1, dtype=torch.complex128), ValueError, "16 bytes"),
        ([1, "a"], TypeError, "mix numbers and strings"),
        (["a", b"a"], TypeError, "mix strings and bytes"),
        ([1, {}], TypeError, "dict.*position 1"),
        (range(2**32), ValueError, "4294967295 keys, not 4294967296"),
        (torch.zeros(1).expand(2**40), ValueError, "4294967295 keys"),
        (np.broadcast_to(0, 2**40), ValueError, "4294967295 keys"),
    ],
)
def test_bad_keys_are_refused(device, keys, error, message):
    with pytest.raises(error, match=message):
        HashMap(keys, device=device)


@pytest.mark.registered
def test_bad_queries_are_refused():
    table = HashMap([1])
    with pytest.raises(TypeError, match=r"numbers.*with strings"):
        table.find(["1"])
    with pytest.raises(RuntimeError, match="table is on cpu and the query on pinion:0"):
        table.find(torch.ones(1, device="pinion"))


def test_keys_must_fit_the_dtype_asked_for():
    assert HashMap([255], dtype=torch.uint8).dtype == torch.uint8
    with pytest.raises(ValueError, match=r"256 does not fit torch\.uint8"):
        HashMap([0, 256], dtype=torch.uint8)


def test_the_map_owns_its_keys_and_draws_no_random_numbers():
    keys, state = torch.tensor([1, 2]), torch.get_rng_state()
    table = HashMap(keys)
    keys.zero_()
    table.keys().zero_()
    assert list(table) == [1, 2]
    assert_same(torch.get_rng_state(), state)


@pytest.mark.registered
def test_a_table_answers_wherever_it_is_moved(device):
    table = HashMap(range(0, 300, 3), device=device)
    assert table.to(device.type) is table
    on_cpu = table.to("cpu")
    pinned, shared = on_cpu.pin_memory(), on_cpu.copy().share_memory_()
    assert pinned.pin_memory() is pinned
    assert (pinned.is_pinned(), shared.is_shared()) == (True, True)
    assert (on_cpu.is_pinned(), on_cpu.is_shared()) == (False, False)
    for moved in (table.copy(), pinned, shared, pinned.to("pinion:1", non_blocking=True)):
        assert moved.find([297, 1]).tolist() == [99, -1]
        assert_same(moved._parts(), table._parts())
