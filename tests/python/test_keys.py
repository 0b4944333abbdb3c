"""Every kind of key, from every container, compares as it would in a dict."""

import datetime
import sys
import uuid
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import torch_pinion as pinion
from key_kinds import KINDS, as_python, containers, make_keys
from torch_pinion import HashMap, HashTensor

pytestmark = [pytest.mark.tables, pytest.mark.filterwarnings("error")]

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize("kind", KINDS)
def test_keys_from_any_container_answer_queries_from_any_other(device, kind):
    keys, query = make_keys(kind, [5, 0, 77, 2, 3]), make_keys(kind, [3, 1, 0, 77, 3])
    for hold in containers(kind):
        table = HashMap(hold(keys), device=device)
        assert as_python(table.keys()) == as_python(list(table)) == keys
        assert [table[key] for key in table] == [0, 1, 2, 3, 4]
        for ask in containers(kind):
            assert table.find(ask(query)).tolist() == [4, -1, 1, 2, 4]
            assert table.find(ask([])).shape == (0,)
        assert table.find([query[:2], query[2:4]]).tolist() == [[4, -1], [1, 2]]
        assert HashMap(hold([]), device=device).find(query).tolist() == [-1] * 5


@pytest.mark.parametrize("kind", KINDS)
def test_unique_numbers_keys_as_first_seen(kind, threads):
    numbers = torch.randint(5000, (12_000,)).tolist()
    for keys in (make_keys(kind, numbers), make_keys(kind, range(99))):
        model = {key: row for row, key in enumerate(dict.fromkeys(keys))}
        distinct, inverse = pinion.unique(containers(kind)[2](keys))
        assert as_python(distinct) == list(model)
        assert inverse.tolist() == [model[key] for key in keys]


@pytest.mark.setups("host")
@pytest.mark.parametrize("spread", [10, 300_000, 2**62])
def test_unique_is_right_however_many_ids_repeat(spread, threads):
    drawn = torch.randint(spread, (700_000,))
    for ids in (drawn, drawn.sort().values, drawn // (1 + torch.arange(len(drawn)).flip(0))):
        distinct, inverse = pinion.unique(ids)
        assert distinct.tolist() == list(dict.fromkeys(ids.tolist()))
        assert distinct[inverse].equal(ids)


def test_unique_keeps_shape_dtype_and_device_and_shares_no_memory(device):
    ids = torch.tensor([[7, 5], [5, 9]], dtype=torch.int16, device=device).t()
    distinct, inverse = pinion.unique(ids)
    assert (distinct.dtype, distinct.device, inverse.device) == (ids.dtype, device, device)
    assert (distinct.tolist(), inverse.tolist()) == ([7, 5, 9], [[0, 1], [1, 2]])
    ids = torch.tensor([3, 4], device=device)
    pinion.unique(ids)[0].zero_()
    assert ids.tolist() == [3, 4]
    assert [part.tolist() for part in pinion.unique([])] == [[], []]
    assert pinion.unique(torch.tensor([NAN, 0.0, -NAN, -0.0]))[1].tolist() == [0, 1, 0, 1]
    with pytest.raises(ValueError, match=r"null.*position 1"):
        pinion.unique(["a", None])


NUMBERS = [0, 1, -1, 0.5, 0.1, 255, 2049, 2**24 + 1, 2**53 + 1, 2**63, -(2**63), 1e300, INF, 1 + 2j]
DTYPES = "bool uint8 int16 int64 uint64 float8_e5m2 float16 bfloat16 float32 float64 complex64"


def held_by(dtype):
    """Those of NUMBERS that the dtype holds, or else rounds to something."""
    if dtype.is_complex:
        return torch.tensor(NUMBERS, dtype=torch.complex128).to(dtype)
    real = [number for number in NUMBERS if not isinstance(number, complex)]
    if dtype.is_floating_point:
        return torch.tensor(real, dtype=torch.float64).to(dtype)
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return torch.tensor([n for n in real if isinstance(n, int) and low <= n <= high], dtype=dtype)


@pytest.mark.parametrize("name", DTYPES.split())
def test_numbers_of_every_dtype_compare_by_value(device, name):
    dtype = getattr(torch, name)
    model = {key: row for row, key in enumerate(dict.fromkeys(held_by(dtype).tolist()))}
    table = HashMap(torch.tensor(list(model), dtype=dtype), device=device)
    for other in [*DTYPES.split(), "complex128"]:
        query = held_by(getattr(torch, other))
        expected = [model.get(key, -1) for key in query.tolist()]
        assert table.find(query.to(device)).tolist() == expected, other


def test_zeros_are_one_key_and_so_are_nans(device):
    odd_nan = torch.tensor([-1]).view(torch.float64)
    for dtype in (torch.float16, torch.float64):
        table = HashMap(torch.tensor([NAN, -0.0], dtype=dtype), device=device)
        assert table.find(odd_nan).tolist() == [0]
        assert table.find([0, 0.0, False, NAN, None]).tolist() == [1, 1, 1, 0, -1]
    assert HashMap([0], device=device).find([NAN, -0.0]).tolist() == [-1, 0]


def test_only_a_python_float_is_rounded_to_the_keys_dtype():
    table = HashMap(torch.tensor([0.1, 2.0**24]))
    assert table.find([0.1, 2.0**24 + 1, 2**24 + 1, np.float64(0.1)]).tolist() == [0, 1, -1, -1]
    assert table.find(np.array([0.1])).tolist() == [-1]
    assert table.insert([0.1, 0.2]).tolist() == [0, 2]
    assert table.dtype == torch.float32
    assert HashMap([0.1, 1]).dtype == torch.float64


def test_other_python_numbers_compare_by_value():
    table = HashMap([0.5, 2.0**70, 3])
    query = [Fraction(1, 2), Decimal("0.5"), 2**70, 2**70 + 1, Fraction(1, 3), np.int8(3), 3 + 0j]
    assert table.find(query).tolist() == [0, 0, 1, -1, -1, 2, 2]
    assert HashMap([2**60 + 1, 1.0]).find([2**60, 2**60 + 1]).tolist() == [-1, 0]
    assert table.find([torch.tensor(3), np.array(0.5)]).tolist() == [2, 0]


def test_strings_are_compared_in_full(device):
    keys = ["", "\0", "a", "a\0", "\ud800", "é", "e\u0301", "x" * 5000, "x" * 4999 + "y"]
    table = HashMap(keys, device=device)
    assert table.find([*keys, "x" * 4999, "\0\0"]).tolist() == [*range(9), -1, -1]
    assert list(table) == keys
    assert (table["a"], table.find("b").shape, table.dtype) == (2, (), str)


def strings_that_collide(table, count):
    """A first word equal to the table's secret cancels the second. See backend/hash/text.h."""
    product = (0x243F6A8885A308D3 ^ int(table._parts()[0][0, 2]) % 2**64) * 0x9E3779B97F4A7C15
    secret = ((product >> 64) ^ product) * 0xD1342543DE82EF95 % 2**64
    return [secret.to_bytes(8, "little") + n.to_bytes(8, "little") for n in range(count)]


def test_strings_with_one_hash_stay_apart(device, monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda bits: 12345)
    keys = strings_that_collide(HashMap(dtype=bytes), 14)
    table = HashMap(keys[:7], device=device)
    assert (table._parts()[0][1:, :5].cpu().unique() == 0).all(), "the hashes differ"
    assert table.find(keys).tolist() == [*range(7), *[-1] * 7]
    assert table.erase(keys[2:4]).all()
    assert table.insert(keys[3:] + keys[3:5]).tolist() == [7, 4, 5, 6, *range(8, 15), 7, 4]
    assert table.find(keys[:4]).tolist() == [0, 1, -1, 7]
    with pytest.raises(ValueError, match="positions 1 and 3"):
        HashMap([*keys[:3], keys[1]], device=device)


def test_timestamps_compare_as_instants():
    table = HashMap(np.array(["1969-12-31T23:59:59", "2020-01-01", "9999-01-01"], "M8[s]"))
    zone = datetime.timezone(datetime.timedelta(hours=-2))
    query = [
        np.datetime64(-(10**9), "ns"),
        np.datetime64(-(10**9) + 1, "ns"),
        np.datetime64("2020"),
        datetime.date(9999, 1, 1),
        datetime.datetime(2019, 12, 31, 22, tzinfo=zone),
        pd.Timestamp("2020-01-01T01:00+01:00"),
        pd.Timestamp("2020-01-01T00:00:00.000000001"),
    ]
    assert table.find(query).tolist() == [0, -1, 1, 2, 1, 1, -1]
    assert table.find(pa.array([datetime.date(2020, 1, 1)])).tolist() == [1]
    assert table.find([np.array(["2020"], "M8[ns]")]).tolist() == [[1]]
    # In nanoseconds this day wraps round to the key.
    day = np.array([2**40], "M8[D]")
    wrapped = (day.view(np.int64) * 86_400_000_000_000).view("M8[ns]")
    assert HashMap(wrapped).find(day).tolist() == [-1]


@pytest.mark.parametrize(
    "data",
    [
        ["a", None],
        ["a", NAN],
        pd.Series(["a", None]),
        pd.Series(["a", pd.NA], dtype="string[python]"),
        pd.Categorical(["a", None]),
        pa.array(["a", None]),
        pa.array(["a", None]).dictionary_encode(),
        np.ma.array(["a", "a"], mask=[False, True]),
        list(np.ma.array(["a", "a"], mask=[False, True])),
        [uuid.UUID(int=0), None],
        pd.array([0.0, None], dtype="Float32"),
        np.array([0, "NaT"], "M8[s]"),
        [np.datetime64(0, "s"), np.datetime64("NaT", "s")],
        [pd.Timestamp(0), pd.NaT],
        pa.array([0, None], pa.timestamp("s")),
        pa.array([False, None]),
    ],
    ids=lambda data: type(data).__name__,
)
def test_a_null_of_any_kind_misses_and_is_no_key(data):
    table = HashMap(data[:1])
    assert table.find(data).tolist() == [0, -1]
    assert table.find(data[1:]).tolist() == [-1]
    for attempt in (HashMap, HashTensor, table.insert):
        with pytest.raises(ValueError, match=r"null.*position 1"):
            attempt(data)


def test_a_null_is_not_the_empty_string():
    assert HashMap([""]).find(pa.array([None, ""])).tolist() == [-1, 0]


def test_kinds_do_not_mix():
    names = {"int": "numbers", "str": "strings", "bytes": "bytes", "uuid": "UUIDs"}
    names |= {"timestamp": "timestamps", "duration": "durations"}
    for kind, name in names.items():
        table = HashMap(make_keys(kind, [1]))
        for other in names.keys() - {kind}:
            for attempt in (table.find, table.insert, table.erase):
                with pytest.raises(TypeError, match=f"{name}.* with {names[other]}"):
                    attempt(containers(other)[2](make_keys(other, [1])))
        assert HashMap(dtype=table.dtype).dtype == table.dtype


def test_a_frame_of_mixed_dtypes_loses_no_digit():
    frame = pd.DataFrame({"a": [2**60 + 1], "b": [0.5]})
    assert HashMap([2**60, 2**60 + 1]).find(frame).tolist() == [[1, -1]]


@pytest.mark.parametrize("kind", KINDS)
def test_arrays_are_read_without_a_python_loop(kind):
    def lines_run(data):
        count = 0

        def trace(frame, event, argument):
            nonlocal count
            count += 1
            return trace

        sys.settrace(trace)
        try:
            HashMap(data).find(data)
        finally:
            sys.settrace(None)
        return count

    keys = make_keys(kind, range(20_000))
    for hold in containers(kind):
        if not isinstance(data := hold(keys), list):
            assert lines_run(data) < len(keys), type(data)
