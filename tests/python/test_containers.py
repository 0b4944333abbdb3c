"""Frames, Arrow data and decimals as keys and values. No id may be rounded on the way."""

import datetime
import itertools
import random
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import torch_pinion as pinion
from key_kinds import KINDS, as_python, make_keys
from support import assert_same, run_python
from torch_pinion import HashMap, HashTensor

pl = pytest.importorskip("polars")

pytestmark = [pytest.mark.setups("unregistered"), pytest.mark.filterwarnings("error")]

BIG = 2**60 + 1


class OnlyTheInterface:
    def __init__(self, data):
        self.__arrow_c_stream__ = data.__arrow_c_stream__


def arrow_type(kind):
    special = {"unsigned": pa.uint64(), "uuid": pa.uuid()}
    return special.get(kind) or pa.array(make_keys(kind, [1])).type


def random_column(rng, kind, keys):
    """In chunks that start part of the way into their buffers."""
    stored = [key.bytes if isinstance(key, uuid.UUID) else key for key in keys]
    cuts = sorted([0, len(keys), *rng.choices(range(len(keys) + 1), k=rng.randrange(4))])
    whole = pa.array([None] * (padding := rng.randrange(12)) + stored, arrow_type(kind))[padding:]
    chunks = [whole[begin:end] for begin, end in itertools.pairwise(cuts)]
    if kind in ("str", "int") and rng.random() < 0.5:
        chunks = [chunk.dictionary_encode() for chunk in chunks]
    return pa.chunked_array(chunks)


@pytest.mark.parametrize("kind", KINDS)
def test_random_frames_agree_with_dict(kind):
    rng = random.Random(kind)
    model = {key: row for row, key in enumerate(make_keys(kind, range(20)))}
    table, choices = HashMap(list(model)), [*make_keys(kind, range(30)), *[None] * 8]
    for _ in range(25):
        rows = rng.randrange(20)
        columns = [rng.choices(choices, k=rows) for _ in range(rng.randrange(1, 4))]
        columns[-1] = [None] * rows if rng.random() < 0.2 else columns[-1]
        expected = [[model.get(key, -1) for key in row] for row in zip(*columns, strict=True)]
        arrow = pa.table({f"c{i}": random_column(rng, kind, c) for i, c in enumerate(columns)})
        frames = [arrow, OnlyTheInterface(arrow), arrow.to_pandas(types_mapper=pd.ArrowDtype)]
        frames.append(pd.DataFrame(dict(enumerate(columns)), dtype=object))
        frames += [] if kind == "uuid" else [pl.from_arrow(arrow)]
        for frame in frames:
            assert table.find(frame).tolist() == expected, type(frame)
        assert table.find(arrow[1:]).tolist() == expected[1:]
        assert table.find(arrow["c0"]).tolist() == [row[0] for row in expected]


@pytest.mark.parametrize(
    "frame",
    [
        pl.DataFrame({"a": [BIG, None], "b": [BIG - 1, BIG]}),
        pd.DataFrame({"a": [BIG, None], "b": [BIG - 1, BIG]}, dtype="Int64"),
        pd.DataFrame({"a": pd.array([BIG, None], "Int64"), "b": np.array([BIG - 1, BIG], "u8")}),
        pd.DataFrame({"a": pd.Categorical([BIG, None]), "b": pd.Categorical([BIG - 1, BIG])}),
        pd.DataFrame({"a": pd.arrays.SparseArray([BIG, 0]), "b": [BIG - 1, BIG]}),
        pd.MultiIndex.from_arrays(
            [pd.array([BIG, None], "Int64"), [BIG - 1, BIG]], names=["a", "a"]
        ),
        pa.table({"a": pa.array([BIG, None], pa.uint64()), "b": [BIG - 1, BIG]}),
        pa.record_batch({"a": [BIG, None], "b": [BIG - 1, BIG]}),
    ],
    ids=lambda frame: type(frame).__name__,
)
def test_a_frame_keeps_large_ids_exact(frame):
    assert HashMap([BIG - 1, BIG]).find(frame).tolist() == [[1, 0], [-1, 1]]


def test_columns_of_a_frame_must_be_of_one_kind():
    table = HashMap(["a"])
    assert table.find(pd.DataFrame({"a": ["a"], "b": [np.nan]})).tolist() == [[0, -1]]
    with pytest.raises(TypeError, match="mix numbers and strings"):
        table.find(pl.DataFrame({"a": ["a"], "b": [1]}))


def test_arrow_lists_of_one_length_are_a_dimension():
    table, rows = HashMap([BIG, 7]), [[0, 0], [7, BIG], [BIG - 1, None]]
    for kind in (pa.list_(pa.int64()), pa.large_list(pa.int64()), pa.list_(pa.int64(), 2)):
        assert table.find(pa.array(rows, kind)[1:]).tolist() == [[1, 0], [-1, -1]]
    assert table.find(pa.array([None, [7]], pa.list_(pa.int64(), 1))).tolist() == [[-1], [1]]
    assert table.find(pl.Series(rows)).tolist() == [[-1, -1], [1, 0], [-1, -1]]
    with pytest.raises(ValueError, match="same length"):
        table.find(pa.array([[1], [2, 3]]))


def test_polars_types_are_read_by_value():
    ids = [uuid.UUID(int=5), uuid.UUID(int=6)]
    assert as_python(HashMap(pl.Series(ids, dtype=pl.Object)).keys()) == ids
    table = HashMap([7, BIG])
    assert table.find(pl.Series([BIG, BIG + 2**64, None], dtype=pl.Int128)).tolist() == [1, -1, -1]
    assert table.find(pl.Series([7, 2**128 - 1], dtype=pl.UInt128)).tolist() == [0, -1]
    words = ["short", "longer than twelve bytes", None]
    for dtype in (pl.String, pl.Categorical, pl.Enum(words[1::-1])):
        assert HashMap(words[:2]).find(pl.Series(words, dtype=dtype)).tolist() == [0, 1, -1]
    day = datetime.date(9999, 1, 1)
    assert HashMap([day]).find(pl.Series([day, None])).tolist() == [0, -1]
    with pytest.raises(TypeError, match="format 'ttn'"):
        HashMap(pl.Series([datetime.time(1)]))


def test_polars_needs_no_pyarrow():
    run_python(
        """
        import sys
        sys.modules["pyarrow"] = None
        import polars as pl
        table = pinion.HashTensor(pl.Series(["a", "b"]), pl.DataFrame({"x": [1.0, 2], "y": [3, 4]}))
        assert table[pl.Series(["b"])].tolist() == [[2, 4]]
        """
    )


def test_dictionary_chunks_need_not_share_a_dictionary():
    def chunk(first):
        words = [f"k{first + i}" for i in range(100)]
        return pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), words)

    table = HashMap([f"k{i}" for i in range(200)])
    assert table.find(pa.chunked_array([chunk(0), chunk(100)])).tolist() == list(range(200))


def test_formats_without_a_reader_go_through_python_objects():
    encoded = pa.RunEndEncodedArray.from_arrays([2, 3], [BIG, 5])
    assert HashMap([5, BIG]).find(encoded).tolist() == [1, 1, 0]


def test_a_stream_that_fails_gives_its_reason():
    def batches():
        yield pa.record_batch({"a": [1]})
        raise OSError("the disk is gone")

    table = HashMap([5])
    with pytest.raises(RuntimeError, match="the disk is gone"):
        table.insert(pa.RecordBatchReader.from_batches(pa.schema({"a": pa.int64()}), batches()))
    assert list(table) == [5]


@pytest.mark.parametrize(
    "kind",
    [pa.decimal128(38, 0), pa.decimal128(38, 9), pa.decimal256(76, 38), pa.decimal256(60, 2), None],
    ids=str,
)
def test_decimals_compare_by_value(kind):
    def column(numbers):
        decimals = [None if number is None else Decimal(number) for number in numbers]
        return pd.Series(decimals) if kind is None else pa.array([None, *decimals], kind)[1:]

    table = HashMap(column([-BIG, 0, BIG]))
    assert (table.dtype, list(table)) == (torch.int64, [-BIG, 0, BIG])
    assert table.find(column([BIG, BIG - 1, None, BIG + 2**64])).tolist() == [2, -1, -1, -1]
    assert list(HashMap(column([2**64 - 1]))) == [2**64 - 1]
    if kind is None or kind.scale > 0:
        assert HashMap([0.5, 0.1, 3]).find(column(["0.5", "0.1", 3])).tolist() == [0, -1, 2]


def test_narrow_and_scaled_decimals():
    table = HashMap([-300, 2**40])
    assert table.find(pa.array([Decimal(-300)], pa.decimal32(9, 2))).tolist() == [0]
    assert table.find(pa.array([Decimal(2**40)], pa.decimal64(18, 0))).tolist() == [1]
    assert table.find(pa.array([Decimal("-3e2")], pa.decimal128(5, -2))).tolist() == [0]
    odd = [Decimal("1e999999999"), Decimal("NaN"), Decimal("-Infinity"), Decimal("-300.00")]
    assert table.find(odd).tolist() == [-1, -1, -1, 0]


@pytest.mark.parametrize(
    ("keys", "shown"),
    [
        ([1, 2**70 + 1], str(2**70 + 1)),
        ([2**70], str(2**70)),
        ([-1, 2**63], str(2**63)),
        ([10**5000], r"1\.000000e\+5000"),
        (pa.chunked_array([[Decimal("1.0")], [Decimal("0.1")]]).dictionary_encode(), r"0\.1"),
        (pl.Series([3, 2**100 + 1], dtype=pl.Int128), str(2**100 + 1)),
    ],
    ids=range(6),
)
def test_a_number_that_no_dtype_holds_is_shown(keys, shown):
    for attempt in (HashMap, HashMap([5]).insert):
        with pytest.raises(ValueError, match=f"the key {shown} "):
            attempt(keys)


def test_messages_shorten_long_keys():
    long = "k" * 1_000_000
    attempts = [
        lambda: HashMap([long] * 2),
        lambda: HashMap([long.encode()] * 2),
        lambda: HashMap([{long: 1}]),
        lambda: HashTensor(["a"], [True])[[long]],
    ]
    for attempt in attempts:
        with pytest.raises((ValueError, TypeError, KeyError), match="kkk") as raised:
            attempt()
        assert len(str(raised.value)) < 300


def test_nesting_is_limited():
    endless, deep = [], [5]
    endless += [endless, endless]
    for attempt in (HashMap, HashMap([5]).find, pinion.unique):
        with pytest.raises(ValueError, match="at most 64 levels"):
            attempt(endless)
    for _ in range(31):
        deep = [deep]
    assert HashMap([5]).find(deep).shape == (1,) * 32


@pytest.mark.parametrize(
    "hold",
    [
        lambda values: pd.Series([0, *values])[1:],
        lambda values: pd.Series(values, dtype="Float64"),
        lambda values: pd.Series(values, dtype="category"),
        lambda values: pd.Series(map(Decimal, values)),
        lambda values: pa.chunked_array([values[:1], values[1:]]),
        lambda values: np.array(values[::-1])[::-1],
        lambda values: np.array(values, ">f8"),
        pl.Series,
    ],
)
def test_values_come_in_the_containers_of_keys(hold):
    source = hold([1.5, 2.5])
    table = HashTensor(["a", "b"], source)
    assert_same(table[["b", "a"]], torch.tensor([2.5, 1.5], dtype=torch.float64))
    table[["a", "b"]] = hold([3.5, 4.5])
    assert table.tolist() == [3.5, 4.5]
    assert HashTensor(["a", "b"], source).tolist() == [1.5, 2.5]


def test_values_are_never_silently_changed():
    assert HashTensor([1], pa.table({"a": [BIG], "b": pa.array([2], pa.uint8())})).tolist() == [
        [BIG, 2]
    ]
    assert HashTensor([1], pa.array([2**63], pa.uint64())).tolist() == [2**63]
    assert HashTensor([1], pa.array([[1.0, 2.0]], pa.list_(pa.float32(), 2))).dtype == torch.float32
    assert_same(HashTensor([1], pd.Series([Decimal("0.1")]))[1].item(), 0.1)
    assert HashTensor([1], pd.Series([2.5]), dtype=torch.int64).tolist() == [2]  # as a tensor's
    holes = pl.Series([1, None])
    assert_same(
        HashTensor([1, 2], holes, dtype=torch.float32).as_tensor(), torch.tensor([1, np.nan])
    )
    with pytest.raises(ValueError, match="null at position 1"):
        HashTensor([1, 2], holes)
    with pytest.raises(ValueError, match=r"300 at position 0 does not fit torch\.int8"):
        HashTensor([1], pl.Series([300]), dtype=torch.int8)
    with pytest.raises(TypeError, match="must be numbers, not strings"):
        HashTensor([1], pd.Series(["a"]))


def test_seeds_and_edges_come_in_the_containers_of_keys():
    edges = pd.DataFrame({"from": [0, BIG], "to": [0, BIG - 1]})[1:]
    sampler = pinion.data.NeighborSampler([edges["from"], edges["to"]], [-1])
    for seeds in (edges["to"], pl.Series([BIG - 1]), pa.array([Decimal(BIG - 1)])):
        assert sampler.sample(seeds).nodes.tolist() == [BIG - 1, BIG]
    with pytest.raises(ValueError, match="null"):
        sampler.sample(pl.Series([BIG, None]))
    with pytest.raises(TypeError, match="integer ids, not str"):
        sampler.sample(["a"])
