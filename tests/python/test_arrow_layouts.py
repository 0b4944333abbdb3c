"""Arrow's extension types and encodings. The model is the plain column, or `to_pylist`."""

import itertools
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from support import assert_same
from torch_pinion import HashMap, HashTensor
from torch_pinion._keys import arrow
from torch_pinion.nn import HashEmbeddingBag

pytestmark = [pytest.mark.setups("unregistered"), pytest.mark.filterwarnings("error")]


def pieces(rng, array):
    """Chunks that start at offsets, some of them empty."""
    cuts = sorted(rng.choices(range(len(array) + 1), k=4))
    return pa.chunked_array([array[a:b] for a, b in itertools.pairwise(cuts)])


@pytest.mark.parametrize("seed", range(30))
def test_runs_are_read_as_the_plain_column(seed):
    rng = random.Random(seed)
    keys = rng.choice([[5, 2**62, 7], ["a", "", "long enough for a buffer"]])
    plain = pa.array([key for key in rng.choices([*keys, None], k=9) for _ in range(3)])
    runs = pc.run_end_encode(plain, run_end_type=rng.choice([pa.int16(), pa.int64()]))
    column, table = pieces(rng, runs), HashMap(keys[:2])
    assert_same(table.find(column), table.find(column.to_pylist()))
    if len(column) > 0:
        assert_same(table.find(pa.table({"a": column}))[:, 0], table.find(column))


@pytest.mark.parametrize("seed", range(40))
def test_lists_of_any_layout_are_the_same_bags(seed):
    rng = random.Random(seed)
    elements = pa.array(rng.choices(rng.choice([[1, 2, 3, None], ["a", "bc", None]]), k=12))
    starts = [rng.randrange(9) for _ in range(10)]
    sizes, null = [rng.randrange(4) for _ in starts], [rng.random() < 0.2 for _ in starts]
    views = [pa.ListViewArray, pa.LargeListViewArray][seed % 2]
    column = views.from_arrays(starts, sizes, elements, mask=pa.array(null))
    if seed % 4 == 2:
        column = pa.RunEndEncodedArray.from_arrays(list(range(2, 22, 2)), column)
    elif seed % 4 == 3:
        column = pa.DictionaryArray.from_arrays(pa.array([9, 0, None, 3, 3, 5]), column)
    column, bag = pieces(rng, column), HashEmbeddingBag(2, mode="sum")
    bag([elements.to_pylist()])
    assert_same(bag(column), bag(column.to_pylist()))


def test_list_views_of_one_length_add_a_dimension():
    column = pa.ListViewArray.from_arrays([2, 0, 1], [2, 2, 2], [5, 6, 7, 8])
    assert HashMap([5, 6, 7, 8]).find(column).tolist() == [[2, 3], [0, 1], [1, 2]]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 0, 2)])
def test_a_tensor_column_has_its_logical_shape(order):
    stored = np.arange(3 * 24).reshape(3, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=order)
    storage = pa.array(stored.reshape(3, -1).tolist(), kind.storage_type)
    column = pa.ExtensionArray.from_storage(kind, storage)[1:]
    expected = torch.tensor(stored[1:]).permute(0, *(1 + axis for axis in order))
    assert_same(HashMap(range(99)).find(column), expected)
    assert_same(HashMap(range(99)).find(column[0]), expected[0])
    assert_same(HashTensor([1, 2], column).as_tensor(), expected)


def test_known_extension_types_keep_their_meaning():
    flags = pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 7], pa.int8()))
    assert HashTensor([1, 2], flags).tolist() == [False, True]
    assert list(HashMap(pa.array(['{"a": 1}'], pa.json_()))) == ['{"a": 1}']


def test_other_extension_types_are_refused_wherever_they_are():
    months = pa.array(pd.Series(pd.period_range("2020-01", periods=2, freq="M")))
    lists = pa.ListArray.from_arrays([0, 1, 2], months)
    forms = [months, months[0], months[:0], lists, pa.table({"a": months})]
    forms += [pa.DictionaryArray.from_arrays([0], months), pa.array(pd.interval_range(0, 2))]
    forms += [pa.RunEndEncodedArray.from_arrays([1, 2], months)]
    for form in forms:
        with pytest.raises(TypeError, match=r"extension type 'pandas\."):
            HashMap([600]).find(form)
    for use in (lambda: HashEmbeddingBag(2)(lists), lambda: HashTensor([1, 2], months)):
        with pytest.raises(TypeError, match="extension type"):
            use()


@pytest.mark.parametrize("kind", [pa.string(), pa.string_view()])
def test_a_shared_dictionary_is_read_once(monkeypatch, kind):
    words, others = (pa.array([f"{stem} number {n}" for n in range(9)], kind) for stem in "ab")
    chunks = [pa.DictionaryArray.from_arrays([1, 2], each) for each in (words, others, words[1:])]
    reads, read = [], arrow._read_text
    monkeypatch.setattr(arrow, "_read_text", lambda *given: reads.append(1) or read(*given))
    table = HashMap(["a number 1", "a number 2", "b number 1"])
    assert (
        table.find(pa.table({"a": pa.chunked_array(chunks * 5)})).flatten().tolist()
        == [0, 1, 2, -1, 1, -1] * 5
    )
    assert len(reads) == 3


def test_a_stream_of_rows_is_read_once_as_bags():
    frame, bag = pa.table({"a": [1, 2], "b": [3, 4]}), HashEmbeddingBag(2)
    assert_same(bag(frame.to_reader()), bag([[1, 3], [2, 4]]))
