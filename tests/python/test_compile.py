"""Tables under `torch.compile(fullgraph=True)`."""

from collections import OrderedDict

import pytest
import torch
from support import assert_same
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from torch_pinion import HashMap, HashTensor
from torch_pinion.nn import HashEmbedding

pytestmark = pytest.mark.setups("host")

T = torch.tensor
KEYS, QUERY = T([1, 2, 0]), T([[0, 9], [1, 1]])


@pytest.fixture(params=["eager", "aot_eager", "inductor"])
def counter(request):
    torch.compiler.reset()
    return CompileCounterWithBackend(request.param)


@pytest.fixture
def compiled(counter):
    return lambda function, **options: torch.compile(
        function, backend=counter, **({"fullgraph": True} | options)
    )


def test_lookups_and_their_gradients_match_eager_code(compiled, counter):
    def look(table, positions, words, query):
        return (
            table[query],
            table.get(query, default=0) * 2,
            torch.index_select(table, 0, query[0]),
            table[query, 1],
            table[[2, 9]] + table[1] + table[[2.0]],
            table[1:][query],
            table.narrow(1, 0, 1).unsqueeze(-1).squeeze()[query],
            table.contains(query),
            table.sum(),
            positions[query],
            positions.get(query.float(), default=7),
            words[["é", "?"]],
        )

    run = compiled(look)
    for keys in (KEYS, T([9, 1, 5])):
        values = torch.randn(3, 2, requires_grad=True)
        args = HashTensor(keys, values), HashTensor(keys), HashTensor(["a", "é"]), QUERY
        results = [function(*args) for function in (run, look)]
        assert_same(results[0][:8], results[1][:8])
        torch.testing.assert_close(results[0][8:], results[1][8:])
        torch.testing.assert_close(
            *(torch.autograd.grad(sum(r.nansum() for r in each[:9]), values) for each in results)
        )
    assert counter.frame_count == 1


def test_a_query_of_another_length_does_not_recompile(compiled, counter):
    table, rows = HashTensor(KEYS, KEYS * 10.0), HashMap(KEYS)
    look = compiled(lambda query: table[query] + rows.find(query), dynamic=True)
    for length in (4, 5, 6):
        assert look(T([2] * length)).tolist() == [21] * length
    assert counter.frame_count == 1


def test_tables_are_built_and_returned(compiled):
    @compiled
    def build(keys, values, query):
        table = HashTensor(keys, values * 2)
        return {"table": table, "map": HashMap(keys), "rows": HashTensor(keys)[query]}, table[query]

    for keys in (KEYS, torch.arange(20), torch.arange(50).flip(0)):
        values = torch.randn(len(keys), requires_grad=True)
        tables, found = build(keys, values, keys[:2])
        assert tables["rows"].tolist() == tables["map"].find(keys[:2]).tolist() == [0, 1]
        assert_same(tables["table"][keys], values * 2)
        (tables["table"][keys[-1]] + found.sum()).backward()
        assert values.grad.tolist() == [2, 2, *[0] * (len(keys) - 3), 2]
        assert tables["map"].insert([99]).tolist() == [len(keys)]
    with pytest.raises(ValueError, match="positions 0 and 2"):
        build(T([5, 6, 5]), torch.ones(3, requires_grad=True), KEYS[:2])


def test_inserts_within_capacity_are_seen_and_never_recompile(compiled, counter):
    @compiled
    def step(table, keys):
        before = table.contains(keys)
        return before, table.insert(keys), table.erase(keys[:1]), table.find(keys)

    table = HashMap(capacity=6)
    assert [part.tolist() for part in step(table, T([5, 7, 5]))] == [
        [False] * 3,
        [0, 1, 0],
        [True],
        [-1, 1, -1],
    ]
    table.insert(8)
    assert step(table, T([9, 8, 7]))[1].tolist() == [3, 2, 1]
    with pytest.raises(RuntimeError, match=r"reserve\(\)"):
        step(table, T([1, 2, 3]))
    assert list(table.items()) == [(7, 1), (8, 2)]
    table.reserve(1000)
    assert step(table, T([1, 2, 3]))[1].tolist() == [4, 5, 6]
    assert counter.frame_count == 1


def test_a_lookup_is_not_moved_past_a_later_change(compiled):
    @compiled
    def step(table, keys):
        before = table.find(keys)
        return table.insert(keys) + 0 * table.erase(keys[:1]) - before

    assert step(HashMap(capacity=6), T([5, 7])).tolist() == [1, 2]


def test_a_map_that_was_built_in_a_graph_changes_there_and_later(compiled):
    @compiled
    def build(keys):
        table = HashMap(keys, capacity=9)
        return table, table.insert(keys + 1), table.find(keys + 2)

    table, inserted, found = build(KEYS)
    assert (inserted.tolist(), found.tolist()) == ([1, 3, 0], [3, -1, 1])
    assert compiled(table.erase)(KEYS[:1]).item()
    assert list(table) == [2, 0, 3]


def test_lookups_work_in_branches_and_checkpoints(compiled):
    table, weight = HashMap(KEYS), torch.ones(3, requires_grad=True)

    @compiled
    def look(query):
        rows = torch.cond(query.sum() > 0, table.find, lambda q: table.find(-q), (query,))
        return (
            checkpoint(lambda w: w[table.find(query)].square(), weight, use_reentrant=False) * rows
        )

    look(T([2, 0])).sum().backward()
    assert weight.grad.tolist() == [0, 2, 4]


def test_a_lookup_in_a_branch_is_not_moved_past_a_later_change(compiled):
    def step(table, keys):
        before = torch.cond(keys.sum() > 0, table.find, lambda q: table.find(-q), (keys,))
        return table.insert(keys) - before

    assert compiled(step, fullgraph=False)(HashMap(capacity=6), T([5, 7])).tolist() == [1, 2]


def test_a_change_of_type_is_seen(compiled):
    table = HashMap()
    look = compiled(lambda: table.find([0.1]))
    assert look().tolist() == [-1]
    table.insert(T([0.5, 0.1]))
    assert look().tolist() == [1]


def test_sparse_gradients_are_made_outside_the_graph(compiled):
    table = torch.nn.Parameter(HashTensor(KEYS, torch.ones(3), sparse_grad=True))
    compiled(lambda query: (table[query] * 2).sum(), fullgraph=False)(T([2, 2])).backward()
    assert (table.grad.is_sparse, table.grad.to_dense().tolist()) == (True, [0, 4, 0])


def test_assignment_goes_by_key(compiled):
    @compiled
    def assign(table, query):
        table[query] = 99.0
        return table[query + 1]

    values = torch.zeros(3)
    assert assign(HashTensor(KEYS, values), T([1, 0])).tolist() == [0, 99]
    assert values.tolist() == [99, 0, 99]


class Tables(dict):
    pass


@pytest.mark.parametrize("container", [dict, OrderedDict, Tables])
def test_tables_sit_in_dicts(compiled, counter, container):
    @compiled
    def look(tables, query):
        tables["map"].insert(query)
        return container(rows=tables["tensor"][query], tensor=tables["tensor"], map=tables["map"])

    for keys in (KEYS, KEYS + 1):
        tables = container(tensor=HashTensor(keys, keys * 10.0), map=HashMap(capacity=9))
        result = look(tables, T([2, 1]))
        assert type(result) is container
        assert result["rows"].tolist() == result["tensor"][[2, 1]].tolist() == [20, 10]
        assert list(result["map"]) == [2, 1]
    assert counter.frame_count == 1


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.map = HashMap([0])
        self.plain = HashTensor(KEYS)
        self.register_buffer("buffer", HashTensor(KEYS, T([10.0, 20, 30])))
        self.weight = torch.nn.Parameter(HashTensor(KEYS, T([100.0, 200, 300])))

    def forward(self, query):
        return self.map.find(query), self.plain[query] + self.buffer[query] + self.weight[query]


def test_tables_are_module_attributes(compiled, counter):
    model = Model()
    run, query = compiled(model), T([1, 0])
    assert [part.tolist() for part in run(query)] == [[-1, 0], [110, 332]]
    model.buffer[1] = 50
    model.map.insert(range(100))
    rows, total = run(query)
    assert (rows.tolist(), total.tolist()) == ([1, 0], [150, 332])
    total.sum().backward()
    assert model.weight.grad.tolist() == [1, 0, 1]
    assert counter.frame_count == 1


def test_an_embedding_grows_outside_the_graph_and_is_read_within_it(compiled):
    embedding = HashEmbedding(2)
    train = compiled(lambda ids: embedding(ids).sum(), fullgraph=False)
    for ids in (T([5, 6]), T([7, 5])):
        train(ids).backward()
    assert embedding.weight.grad[:, 0].tolist() == [2, 1, 1]
    assert_same(compiled(embedding.eval())(T([7, 1])), embedding(T([7, 1])))


def operator_samples(embedding):
    ends, text = T([1, 3]), T([97, 98, 99], dtype=torch.uint8)
    valid, values = QUERY > 0, torch.randn(3, 2, requires_grad=True)

    packed = HashTensor(KEYS, values.detach()).quantize()._as_stored

    def numbers():
        return HashMap(KEYS, capacity=9)._parts()

    def strings():
        return HashMap(["bc", "x", "y"], capacity=9)._parts()

    return {
        "embedding_follow": [
            (embedding._table.handle, T([1, -1]), T([2, 0, 2]), torch.ones(2, 1), False)
        ],
        "embedding_lookup": [
            (numbers(), QUERY, None, values, None, None, False, None),
            (numbers(), QUERY, None, values, "mean", None, False, None),
            (
                strings(),
                ends,
                text,
                values,
                "sum",
                T([0, 0]),
                False,
                torch.rand(2).requires_grad_(),
            ),
        ],
        "hash_build": [(KEYS, None, 0, 1), (torch.rand(1), None, 0, 1), (ends, text, 30, 1)],
        "hash_cast": [(KEYS, torch.int64), (QUERY.t(), torch.float16)],
        "hash_copy": [(QUERY.t(), torch.device("cpu"), False)],
        "hash_find": [
            (numbers(), QUERY.t(), None, valid, None),
            (strings(), ends, text, None, None),
        ],
        "hash_insert": [(numbers(), QUERY, None), (strings(), ends, text)],
        "hash_erase": [(numbers(), QUERY, None, valid), (strings(), ends, text, None)],
        "hash_expand": [tuple(packed)],
        "hash_gather_quantized": [(numbers(), QUERY, None, valid, *packed, 0.5)],
        "hash_gather_quantized_into": [
            (numbers(), QUERY, None, None, *packed, 1, torch.zeros(2, 2, 2))
        ],
        "hash_fence": [(T(1), QUERY)],
        "hash_gather": [
            (numbers(), QUERY, None, valid, values, 0.5),
            (strings(), ends, text, None, values, 0),
        ],
        "hash_gather_into": [
            (numbers(), QUERY, None, None, values.detach(), 1, torch.zeros(2, 2, 2)),
        ],
    }


def test_every_operator_passes_opcheck():
    embedding = HashEmbedding(1)
    embedding([5, 6])
    samples = operator_samples(embedding)
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("pinion::")]
    assert sorted(names) == sorted(f"pinion::{name}" for name in samples)
    for name, calls in samples.items():
        for args in calls:
            torch.library.opcheck(getattr(torch.ops.pinion, name).default, args)


def test_no_operator_is_captured_in_a_cuda_graph():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("pinion::")]
    assert names
    for name in names:
        operator = getattr(torch.ops.pinion, name.removeprefix("pinion::")).default
        assert torch.Tag.cudagraph_unsafe in operator.tags, name
