import contextlib
import copy
import pickle

import numpy as np
import pytest
import torch
from pyg_peer import import_pyg
from support import assert_same
from torch.utils.data import DataLoader
from torch_pinion import HashTensor

pytestmark = pytest.mark.tables

NAN = float("nan")
KEYS = [1, 2, 0, -(2**63)]  # the first three are also positions, but not their own


@pytest.fixture(params=[True, False], ids=["values", "positions"])
def table(request):
    return HashTensor(KEYS, torch.arange(4) if request.param else None)


LAYOUTS = {
    "vector": lambda x: x[:, 0, 0],
    "dense": lambda x: x,
    "gaps between rows": lambda x: x[:, 1],
    "gaps in rows": lambda x: x[:, :, ::2],
    "column major": lambda x: x.transpose(0, 2).contiguous().transpose(0, 2),
    "one row for all": lambda x: x[:1].expand_as(x),
    "empty rows": lambda x: x[:, :0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "marker"),
    [(torch.float32, NAN), (torch.bfloat16, NAN), (torch.complex128, NAN), (torch.int8, -1)],
)
def test_rows_come_by_key_with_a_marker_for_misses(device, layout, dtype, marker):
    keys = torch.randint(-(2**63), 2**63 - 1, (50,))
    values = LAYOUTS[layout](torch.randint(100, (50, 3, 4)).to(device, dtype))
    rows = torch.randint(50, (6, 5))
    missing = torch.rand(6, 5) < 0.3
    query = keys[rows] + missing
    expected = values.cpu()[rows]
    expected[missing] = marker

    table = HashTensor(keys, values)
    assert table[query].device == device
    assert type(table[query]) is torch.Tensor
    assert_same(table[query], expected)
    assert_same(table.get(query, out=values.new_empty(0)), expected)
    assert_same(table[query[0, 0].item()], expected[0, 0])
    expected[missing] = 7
    assert_same(table.get(query, default=7), expected)


@pytest.mark.filterwarnings("ignore:Constructing a Categorical")
def test_answers_match_pygs():
    keys, values = torch.randint(2**40, (500,)), torch.randn(500, 3)
    query = torch.cat([keys.flip(0), keys + 1])
    for value in (values, None):
        assert_same(HashTensor(keys, value)[query], import_pyg().HashTensor(keys, value)[query])


def test_without_values_a_key_gives_its_position(device):
    table = HashTensor([10, 20, 30], device=device)
    assert table[[30, 5]].tolist() == table.find([30, 5]).tolist() == [2, -1]
    assert table.get(
        [30, 5], default=9, out=torch.empty(2, dtype=torch.int64, device=device)
    ).tolist() == [2, 9]
    assert table.tolist() == [0, 1, 2]
    assert_same(table.float()[[20]], torch.tensor([1.0]))
    assert 10 in table
    assert 1 not in table
    with pytest.raises(RuntimeError, match="without values"):
        table.add_(1)


def test_an_empty_table_misses_everything(device):
    assert HashTensor([], torch.empty(0, 2), device=device)[[1]].isnan().tolist() == [[True, True]]


@pytest.mark.parametrize("values", [[0, 1], None])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.uint64])
def test_a_miss_is_a_key_error_where_no_marker_exists(device, dtype, values):
    table = HashTensor([10, 20], values, dtype=dtype, device=device)
    out = torch.zeros(2, dtype=dtype, device=device)
    with pytest.raises(KeyError, match=r"position 1.*default"):
        table.get([20, 99], out=out)
    assert out.tolist() == [0, 0]
    assert table[[20]].tolist() == [1]
    assert table.get([10, 99], default=1).tolist() == [0, 1]


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.float8_e4m3fn])
def test_dtypes_with_few_kernels_are_gathered_from_rows_with_gaps(device, dtype):
    values = torch.tensor([[1, 2], [3, 4]]).to(dtype).to(device).t()
    assert HashTensor([5, 6], values).get([6, 0], default=8).tolist() == [[2, 4], [8, 8]]


def test_the_largest_unsigned_default_is_exact():
    table = HashTensor([5], dtype=torch.uint64)
    assert table.get([5, 0], default=2**64 - 1).tolist() == [0, 2**64 - 1]


@pytest.mark.registered
def test_rows_are_gathered_straight_into_pinned_memory():
    out = torch.empty(3, 2, pin_memory=True)
    address, version = out.data_ptr(), out._version
    assert HashTensor([5, 6], [[1.0, 2], [3, 4]]).get([6, 5], out=out[1:]).tolist() == [
        [3, 4],
        [1, 2],
    ]
    assert out.data_ptr() == address
    assert out._version > version


def test_out_may_be_strided_or_share_memory_with_the_inputs(device):
    values = torch.tensor([10, 20, 30], device=device)
    table = HashTensor([1, 2, 3], values)
    strided = values.new_zeros(4)
    table.get([3, 1], out=strided[::2])
    assert strided.tolist() == [30, 0, 10, 0]
    assert table.get([3, 2, 1], out=values).tolist() == [30, 20, 10]


@pytest.mark.parametrize(
    ("make_out", "error", "message"),
    [
        (lambda: torch.zeros(3), ValueError, r"shape \[2\]"),
        (lambda: torch.zeros(2).double(), TypeError, "dtype"),
        (lambda: torch.zeros(2, device="pinion"), RuntimeError, "same device"),
        (lambda: torch.zeros(1).expand(2), RuntimeError, "single memory location"),
        (lambda: torch.zeros(2, requires_grad=True), RuntimeError, "gradients"),
    ],
)
@pytest.mark.registered
def test_a_wrong_out_is_refused_and_unchanged(make_out, error, message):
    out = make_out()
    with pytest.raises(error, match=message):
        HashTensor([1, 2], [1.0, 2.0]).get([1, 2], out=out)
    assert not out.any()


@pytest.mark.parametrize(
    "lookup",
    [
        lambda table, query: table[query],
        lambda table, query: table.index_select(0, query),
        lambda table, query: torch.index_select(input=table, dim=-2, index=query),
        lambda table, query: torch.stack([table.select(0, key) for key in query.tolist()]),
        lambda table, query: table.clone().double().cpu()[query.cpu()].float(),
        lambda table, query: table.index_select(1, query.new_tensor([0, 1]))[query],
    ],
)
def test_values_and_gradients_go_by_key(device, lookup):
    values = torch.randn(4, 2, device=device, requires_grad=True)
    rows = lookup(HashTensor(KEYS, values), torch.tensor([1, 0, 99, 1], device=device))
    assert_same(rows[[0, 1, 3]], values[[0, 2, 0]])
    rows.backward(torch.ones_like(rows))
    assert values.grad.tolist() == [[2, 2], [0, 0], [1, 1], [0, 0]]


def test_gradients_are_right_to_the_second_order(device):
    values = torch.randn(4, 3, dtype=torch.float64, device=device, requires_grad=True)

    def lookup(values):
        return HashTensor(KEYS, values).get([[2, 9], [1, 2]], default=0)

    assert torch.autograd.gradcheck(lookup, values)
    assert torch.autograd.gradgradcheck(lookup, values)


def test_a_table_can_be_a_parameter(device):
    table = torch.nn.Parameter(HashTensor(KEYS, torch.zeros(4), device=device))
    table[[0]].sum().backward()
    torch.optim.SGD([table], lr=1).step()
    assert table[KEYS].tolist() == [0, 0, -1, 0]


def test_a_module_converts_the_tables_that_it_holds(device):
    module = torch.nn.Module()
    module.table = torch.nn.Parameter(HashTensor(KEYS, torch.arange(4.0)))
    module.double().to(device)
    assert_same(module.table[[0]], torch.tensor([2.0], dtype=torch.float64))
    assert module.table[[0]].device == device


def test_copying_between_tables_goes_by_key(device):
    values = torch.zeros(2, device=device)
    target = HashTensor([20, 10], values)
    source = torch.tensor([1.0, 2.0], requires_grad=True)
    assert target.detach().copy_(HashTensor([10.0, 20.0], source.detach()))[[10]].tolist() == [1]
    assert target[[10, 20]].tolist() == [1, 2]
    for keys in ([10, 30], [10], [10, 20, 30]):
        with pytest.raises(ValueError, match="different keys"):
            target.copy_(HashTensor(keys, torch.ones(len(keys))))
    assert values.tolist() == [2, 1]
    target.copy_(HashTensor([10, 20], source))[10].backward()
    assert source.grad.tolist() == [1, 0]


def test_a_key_that_no_dtype_holds_is_not_taken_for_zero():
    table = HashTensor(KEYS)
    assert table[2**70].item() == table.select(0, 2**70).item() == -1
    assert table.index_select(0, 2**70).tolist() == table.index_select(0, [2**70]).tolist() == [-1]


@pytest.mark.parametrize("values", [[0], None])
def test_a_default_must_fit_the_values(values):
    table = HashTensor([1], values, dtype=torch.uint8)
    assert table.get([2], default=np.float32(255)).tolist() == [255]
    for default in (-1, 256, 1.5, NAN):
        with pytest.raises(ValueError, match="does not fit"):
            table.get([2], default=default)


def test_assignment_goes_by_key_and_is_all_or_nothing(device):
    values = torch.zeros(4, 2, device=device)
    table = HashTensor(KEYS, values)
    version = values._version
    table[1] = 9
    table[[0, 2]] = torch.tensor([[1.0, 2], [3, 4]])
    with pytest.raises(KeyError, match="position 1"):
        table[[1, 99]] = 5
    assert values.tolist() == [[9, 9], [3, 4], [1, 2], [0, 0]]
    assert values._version > version


def test_other_operators_see_the_plain_values(device):
    values = torch.ones(4, device=device, requires_grad=True)
    table = HashTensor(KEYS, values)
    assert type(table * 2) is torch.Tensor
    assert table.as_tensor().data_ptr() == values.data_ptr()
    (table * 2).sum().backward()
    assert values.grad.tolist() == [2] * 4
    assert repr(HashTensor([7], [1.5])) == "HashTensor([1.5000])"


def test_what_would_misplace_keys_is_refused():
    table = HashTensor(KEYS, torch.zeros(4, 2))
    with pytest.raises(ValueError, match="2 keys need as many rows"):
        HashTensor([1, 2], torch.zeros(3))
    with pytest.raises(RuntimeError, match="shape of a HashTensor"):
        table.t_()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.registered
def test_copies_cover_the_table_and_aliases_share_it(table, mode):
    with mode():
        copies = [table.clone(), table.to("pinion"), table.to(torch.int32), table.pin_memory()]
        detached = table.detach()
    for result in [*copies, copy.deepcopy(table)]:
        assert result[[0, 5]].tolist() == [2, -1]
        assert all(
            a.data_ptr() != b.data_ptr()
            for a, b in zip(result._parts(), table._parts(), strict=True)
        )
    assert [part.data_ptr() for part in detached._parts()] == [
        part.data_ptr() for part in table._parts()
    ]
    assert table.to("cpu") is table


@pytest.mark.registered
def test_moving_takes_every_part(table):
    moved = table.pin_memory().to("pinion:1", non_blocking=True)
    assert {part.device for part in moved._parts()} == {moved.device} == {torch.device("pinion:1")}
    assert moved.cpu()[KEYS].tolist() == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match="only dense CPU tensors"):
        moved.pin_memory()


@pytest.mark.registered
def test_pinned_and_shared_mean_every_part(table):
    assert (table.is_pinned(), table.is_shared()) == (False, False)
    pinned = table.pin_memory()
    assert pinned.pin_memory() is pinned
    assert table.share_memory_() is table
    assert all(part.is_pinned() for part in [pinned, *pinned._parts()])
    assert all(part.is_shared() for part in [table, *table._parts()])
    assert not HashTensor([1], torch.ones(1).pin_memory()).is_pinned()
    assert not HashTensor([1], torch.ones(1).share_memory_()).is_shared()


def test_detaching_ends_gradients_but_leaves_the_callers_values_alone():
    values = torch.ones(4, requires_grad=True)
    table = HashTensor(KEYS, values)
    assert not table.detach()[[1]].requires_grad
    assert table[[1]].requires_grad
    assert table.detach_() is table
    assert not table[[1]].requires_grad
    assert values.requires_grad


@pytest.mark.registered
def test_loader_workers_read_a_shared_table():
    table = HashTensor(KEYS, torch.arange(4.0)).share_memory_()
    loader = DataLoader(KEYS, batch_size=3, num_workers=2, collate_fn=table.get, pin_memory=True)
    assert [batch.tolist() for batch in loader] == [[0, 1, 2], [3]]


@pytest.mark.parametrize(
    ("dtype", "most"),
    [(torch.bool, 2), (torch.int8, 128), (torch.uint8, 256), (torch.bfloat16, 257)],
)
def test_positions_must_fit_their_dtype_exactly(dtype, most):
    assert HashTensor(range(most), dtype=dtype)[most - 1].item() == most - 1
    with pytest.raises(ValueError, match="wider dtype"):
        HashTensor(range(most + 1), dtype=dtype)
    with pytest.raises(ValueError, match="wider dtype"):
        HashTensor(range(most + 1)).to(dtype)
    # The first release saved such tables.
    load, (version, state) = HashTensor(range(most + 1)).__reduce_ex__(2)
    loaded = load(version, state | {"dtype": dtype})
    assert loaded[1].item() == 1
    for attempt in (lambda: loaded[most], loaded.as_tensor):
        with pytest.raises(ValueError, match="wider dtype"):
            attempt()


def test_a_storage_that_was_freed_is_an_error(device):
    values, query = torch.ones(1000, 8, device=device), torch.arange(1000, device=device)
    table = HashTensor(query, values)
    values.untyped_storage().resize_(0)  # as FSDP does
    with pytest.raises(RuntimeError, match="freed"):
        table[[999]]
    query.untyped_storage().resize_(8)
    for attempt in (table.find, HashTensor):
        with pytest.raises(RuntimeError, match="freed"):
            attempt(query)


@pytest.mark.parametrize("row_shape", [(), (3,), (2, 2)])
def test_sparse_gradients_equal_dense_ones_and_have_sorted_distinct_rows(device, row_shape):
    keys, query = ["a", "b", "c", "d"], [["d", "?"], ["b", "d"]]
    weights, gradients = torch.randn(2, 2, *row_shape, device=device), []
    for sparse in (False, True):
        values = torch.randn(4, *row_shape, device=device, requires_grad=True)
        table = HashTensor(keys, values, sparse_grad=sparse)
        gradients += torch.autograd.grad((table.get(query, 0) * weights).sum(), values)
    assert gradients[1].is_coalesced()
    assert gradients[1].indices().tolist() == [[1, 3]]
    assert_same(gradients[1].to_dense(), gradients[0])


def test_a_parameter_keeps_sparse_gradients_and_trains_as_an_embedding(device):
    embedding = torch.nn.Embedding(4, 2, sparse=True)
    table = HashTensor(range(10, 14), embedding.weight.detach().clone(), sparse_grad=True)
    table = pickle.loads(pickle.dumps(copy.deepcopy(torch.nn.Parameter(table.to(device)))))
    optimizer = torch.optim.SGD([table, embedding.weight], 0.5)
    for rows in (torch.tensor([3, 1, 3]), torch.tensor([0])):
        (table[rows + 10].square().sum().cpu() + embedding(rows).square().sum()).backward()
        assert table.grad.is_sparse
        optimizer.step()
    torch.testing.assert_close(table.as_tensor().cpu(), embedding.weight)
