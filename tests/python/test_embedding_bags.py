import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from support import assert_same, polars
from torch.nn.functional import embedding_bag
from torch_pinion.nn import HashEmbedding, HashEmbeddingBag

pytestmark = pytest.mark.tables

T = torch.tensor
BAGS = [[5, 2**62 + 1], [], [7], [5, 5, 2**62]]
WEIGHTS = [[1.0, 2.0], [], [3.0], [4.0, 5.0, 6.0]]


def as_tensors(bags):
    return [T(bag, dtype=T(bags[0]).dtype) for bag in bags]


def hidden_under_a_null(bags):
    """Arrow lets a null list span values."""
    flat = pa.array([*bags[0], bags[0][0], *bags[2], *bags[3]])
    return pa.ListArray.from_arrays(
        [0, 2, 3, 4, 7], flat, mask=pa.array([False, True, False, False])
    )


RAGGED = {
    "lists": list,
    "tuples": lambda bags: tuple(map(tuple, bags)),
    "a generator": iter,
    "None": lambda bags: [bag or None for bag in bags],
    "arrays": lambda bags: [np.array(bag) for bag in bags],
    "tensors": as_tensors,
    "jagged": lambda bags: torch.nested.nested_tensor(as_tensors(bags), layout=torch.jagged),
    "arrow": pa.array,
    "arrow chunks": lambda bags: pa.chunked_array([pa.array(bags)[:1], pa.array(bags)[1:]]),
    "arrow nulls": hidden_under_a_null,
    "polars": lambda bags: polars().Series(bags),
    "pandas": lambda bags: pd.Series([bag or np.nan for bag in bags]),
    "pandas from parquet": lambda bags: pa.array(bags).to_pandas(),
    "pandas on arrow": lambda bags: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(bags))),
}


@pytest.mark.parametrize("name", RAGGED)
def test_ragged_bags_are_those_of_offsets(name):
    module, plain = HashEmbeddingBag(3, "sum", seed=1), HashEmbeddingBag(3, "sum", seed=1)
    ids, offsets, weights = T(sum(BAGS, [])), T([0, 2, 2, 3]), T(sum(WEIGHTS, []))  # noqa: RUF017
    ragged = RAGGED[name]
    assert_same(module(ragged(BAGS)), plain(ids, offsets))
    assert_same(module.keys(), plain.keys())
    for given in (ragged(WEIGHTS), weights, weights.tolist()):
        assert_same(module(ragged(BAGS), None, given), plain(ids, offsets, weights))


@pytest.mark.parametrize("container", [list, pa.array, RAGGED["polars"], pd.Series])
def test_bags_of_strings_skip_nulls_and_unknown_ids(device, container):
    module = HashEmbeddingBag(2, device=device)
    assert module(container([[], []])).tolist() == [[0, 0]] * 2
    out = module(container([["Drama", None, "NA"], [], [None]]))
    assert list(module.keys()) == ["Drama", "NA"]
    assert_same(out, torch.stack([module.weight.mean(0).cpu(), *torch.zeros(2, 2)]))
    assert_same(module.eval()(container([["new", "NA"]]))[0], module.weight[1])


@pytest.mark.parametrize(
    "container",
    [torch.tensor, np.array, list, pd.DataFrame, lambda rows: polars().DataFrame(np.array(rows))],
)
def test_a_matrix_or_a_frame_has_a_bag_in_each_row(container):
    module = HashEmbeddingBag(2, "sum")
    ids, weights = T([[1, 2], [3, 1]]), T([[1.0, 2.0], [3.0, 4.0]])
    expected = module(ids.view(-1), [0, 2], weights.view(-1))
    assert_same(module(container(ids.tolist()), None, weights), expected)
    module.include_last_offset = True
    assert_same(module(ids.view(-1), T([0, 2, 4], dtype=torch.int32), weights.view(-1)), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((["a", "b"],), ValueError, "'a' is at position 0"),
        ((T([1, 2]),), ValueError, "are not bags"),
        ((T([[1, 2]]), T([0])), ValueError, "must be a vector"),
        ((T([1, 2]), T([1])), ValueError, "start with 0"),
        ((T([1, 2]), T([0, 3])), ValueError, "3 is followed by 2"),
        ((T([1, 2]), T([0, 2, 1])), ValueError, "2 is followed by 1"),
        ((T([1, 2]), T([0.0])), TypeError, "integers"),
        ((T([1, 2]), T([0]), T([1.0])), ValueError, "ids' shape"),
        (([[1, 2], [3]], None, [[1.0], [2.0, 3.0]]), ValueError, "same lengths"),
        (([[1, 2]], None, [[1.0, None]]), ValueError, "null"),
        (([[1], ["a"]],), TypeError, "mix"),
    ],
)
def test_bad_bags_are_refused_and_admit_nothing(arguments, error, message):
    module = HashEmbeddingBag(2, "sum")
    with pytest.raises(error, match=message):
        module(*arguments)
    assert module.num_embeddings == 0


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="'sum' or 'mean'"):
        HashEmbeddingBag(2, "max")
    with pytest.raises(NotImplementedError, match="mode='sum'"):
        HashEmbeddingBag(2)([[1]], None, [[1.0]])
    with pytest.raises(ValueError, match="last offset"):
        HashEmbeddingBag(2, include_last_offset=True)([1, 2], [0, 1])
    for name, value in [
        ("min_count", 0),
        ("max_rows", 0),
        ("max_rows", 2**31),
        ("init_std", -1),
        ("seed", 2**64),
    ]:
        with pytest.raises(ValueError, match=name):
            HashEmbedding(2, **{name: value})


@pytest.mark.parametrize("width", [1, 7, 64, 150])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("mode", ["sum", "mean", "weighted"])
def test_long_and_short_bags_match_pytorch(device, mode, dtype, width):
    weight = torch.randn(50, width).to(dtype)
    module = HashEmbeddingBag.from_pretrained(
        torch.arange(50) * 2**40,
        weight,
        False,
        mode=mode.replace("weighted", "sum"),
        sparse=True,
        device=device,
    )
    rows = (50 * torch.rand(1500) ** 6).long()  # the first row has several chunks
    offsets = T([0, 0, 3, 259, 260, 517, 1300, 1500])
    factors = torch.rand(1500) if mode == "weighted" else None
    exact = weight.double().requires_grad_()
    expected = embedding_bag(
        rows,
        exact,
        offsets,
        mode=module.mode,
        per_sample_weights=factors if factors is None else factors.double(),
    )
    out = module((rows * 2**40).to(device), offsets.to(device), factors)
    upstream = torch.randn(8, 2 * width).to(dtype)
    out.backward(upstream.to(device)[:, :width])
    expected.backward(upstream[:, :width].double())
    gradient = module.weight.grad.cpu()
    assert gradient._indices()[0].tolist() == rows.unique().tolist()
    tolerance = {"rtol": max(torch.finfo(dtype).eps, 1e-5), "atol": 1e-3, "check_dtype": False}
    torch.testing.assert_close(out.cpu().double(), expected, **tolerance)
    torch.testing.assert_close(gradient.to_dense().double(), exact.grad, **tolerance)


def test_results_do_not_depend_on_the_thread_count():
    ids, upstream = (10**5 * torch.rand(140_000) ** 8).long(), torch.randn(300, 24)
    offsets = torch.cat([T([0]), torch.randint(140_000, (299,)).sort().values])
    results, before = [], torch.get_num_threads()
    for count in (1, 2, 5):
        torch.set_num_threads(count)
        module = HashEmbeddingBag(24, seed=3, sparse=True)
        out = module(ids, offsets)
        out.backward(upstream)
        results.append([out, module.weight, module.weight.grad.to_dense()])
    torch.set_num_threads(before)
    assert_same(results[1:], results[:1] * 2)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_first_and_second_derivatives_are_right(mode, dtype):
    module = HashEmbeddingBag(2, mode, dtype=dtype)
    module([[1, 2, 3]])
    module.eval()

    def pool(weight, factors=None):
        arguments = T([1, 9, 3, 3, 2]), T([0, 3, 3]), factors
        return torch.func.functional_call(module, {"weight": weight}, arguments)

    inputs = [module.weight.detach().clone().requires_grad_()]
    for factors in [[]] + [
        [torch.rand(5).double().requires_grad_(each)] for each in (False, True)
    ] * (mode == "sum"):
        assert torch.autograd.gradcheck(pool, inputs + factors)
        assert torch.autograd.gradgradcheck(pool, inputs + factors)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float8_e4m3fn, torch.float16])
def test_rows_of_any_dtype_are_copied_exactly(device, dtype):
    weight = T([[2**62 + 1], [3]] if dtype == torch.int64 else [[-0.0], [3]]).to(dtype)
    module = HashEmbedding.from_pretrained(["a", "b"], weight, device=device)
    assert_same(
        module(["b", "a", "c"]).cpu().view(torch.uint8),
        torch.cat([weight[[1, 0]], weight.new_zeros(1, 1)]).view(torch.uint8),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_read_and_rounded_as_pytorch_does(device, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 64)
    module = HashEmbeddingBag.from_pretrained(range(1024), every, mode="sum", device=device)
    for factor in (1.0, 1.5, 0.3, 1e-3):
        out = module(torch.arange(1024)[:, None], None, torch.full((1024, 1), factor))
        assert_same(out, (every.float() * factor).to(dtype))
