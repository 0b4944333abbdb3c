"""Tables that are pickled, saved, damaged, or handed to other processes."""

import copy
import io
import itertools
import pickle
import random

import pytest
import torch
import torch.multiprocessing as mp
from key_kinds import KINDS, as_python, make_keys
from support import ROOT, assert_same
from torch_pinion import HashMap, HashTensor, _saved
from torch_pinion.nn import HashEmbedding

pytestmark = pytest.mark.tables

FIXTURES = ROOT / "tests" / "fixtures"


def saved_and_loaded(thing, **options):
    file = io.BytesIO()
    torch.save(thing, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


ROUTES = [saved_and_loaded, copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))]


def map_with_a_gap(kind, device="cpu"):
    table = HashMap(make_keys(kind, range(40)), device=device, capacity=50)
    table.erase(make_keys(kind, [1, 7]))
    table.insert(make_keys(kind, [7]))
    return table


def check_map_with_a_gap(table, kind):
    order = [0, *range(2, 7), *range(8, 40), 7]
    assert as_python(table.keys()) == make_keys(kind, order)
    assert table.insert(make_keys(kind, [39, 7, 1])).tolist() == [39, 40, 41]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", KINDS)
def test_tables_come_back_whole(device, kind, route):
    keys, values = make_keys(kind, [4, 2, 9]), torch.randn(3, 2, device=device)
    original = map_with_a_gap(kind, device)
    table, rows, positions = route(
        [
            original,
            torch.nn.Parameter(HashTensor(keys, values)),
            HashTensor(keys, dtype=torch.int16, device=device),
        ]
    )
    assert table.device == rows.device == positions.device == device
    check_map_with_a_gap(table, kind)
    check_map_with_a_gap(original, kind)
    assert isinstance(rows, torch.nn.Parameter)
    assert rows.requires_grad
    assert_same(rows[keys[::-1]], values.flip(0))
    assert_same(positions[keys[::-1]], torch.tensor([2, 1, 0], dtype=torch.int16))
    assert positions._value is None


@pytest.mark.registered
@pytest.mark.parametrize(
    "target", ["cpu", "pinion:0", pytest.param("pinion:1", marks=pytest.mark.two_devices), "meta"]
)
def test_map_location_moves_every_part(device, target):
    tables = [HashMap(["a"], device=device), HashTensor(["a"], [5.0], device=device)]
    for table in saved_and_loaded(tables, map_location=target):
        assert {part.device for part in table._parts()} == {table.device} == {torch.device(target)}
        assert target == "meta" or table.find(["a"]).tolist() == [0]


def fixture_contents():
    """What tests/fixtures/format_1.pt holds."""
    embedding = HashEmbedding(1)
    embedding(["b", "a"])
    embedding.weight.data = torch.tensor([[1.0], [2.0]])
    return {
        "maps": {kind: map_with_a_gap(kind) for kind in KINDS},
        "values": HashTensor(["b", "a"], [[1.0], [2.0]]),
        "positions": HashTensor(torch.tensor([7, 5], dtype=torch.int16)),
        "embedding": embedding.state_dict(),
    }


@pytest.mark.parametrize("version", range(1, _saved.VERSION + 1))
def test_a_file_of_every_format_version_opens(version):
    saved = torch.load(FIXTURES / f"format_{version}.pt", weights_only=True)
    assert saved.keys() == fixture_contents().keys()
    for kind in KINDS:
        check_map_with_a_gap(saved["maps"][kind], kind)
    embedding = HashEmbedding(1).eval()
    embedding.load_state_dict(saved["embedding"])
    assert saved["values"][["a", "b"]].tolist() == embedding(["a", "b"]).tolist() == [[2], [1]]
    assert saved["positions"][[5, 6]].tolist() == [1, -1]


def test_released_pickles_of_whole_modules_and_samplers_open():
    saved = torch.load(FIXTURES / "modules_1.pt", weights_only=False)
    model = saved["model"]
    assert model["users"](["a", "b", "new"])[:2].tolist() == [[2], [1]]
    assert (model["users"].sparse, model["users"].num_embeddings) == (True, 3)
    assert model["films"].eval()([5, 6]).tolist() == [[4], [0]]
    assert model.prices[[5]].tolist() == [50]
    assert_same(tuple(saved["sampler"].sample([20])), tuple(saved["subgraph"]))
    assert saved["typed_sampler"].sample([20], "b").nodes["a"].tolist() == [10, 30]


def test_a_later_format_says_to_upgrade():
    load, (version, state) = HashMap([1]).__reduce__()
    with pytest.raises(ValueError, match=f"version {version + 1}.*upgrade"):
        load(version + 1, state)


@pytest.mark.setups("host")
@pytest.mark.parametrize("kind", ["int", "float", "str", "uuid"])
def test_damaged_tensors_are_refused_or_harmless(kind):
    rng, refused = random.Random(kind), 0
    table, keys = map_with_a_gap(kind), make_keys(kind, range(60))
    load, (version, state) = table._table.__reduce__()
    for _ in range(1500):
        parts = [part.clone() for part in state["parts"]]
        index = rng.randrange(len(parts))
        data = parts[index].view(-1).view(torch.uint8)
        start = rng.randrange(rng.choice([64, len(data)]))
        match rng.randrange(5):
            case 0:
                data[start : start + rng.randrange(200)] = rng.choice([0, 255])
            case 1:
                data[start:].random_()
            case 2:
                parts[index] = parts[index][: rng.randrange(len(parts[index]))]
            case _:
                data[start] ^= 1 << rng.randrange(8)
        try:
            loaded = _saved.load_map(
                version, {"table": load(version, state | {"parts": parts}), "reserved": 0}
            )
        except ValueError as error:
            refused += "damaged" in str(error)
            continue
        assert loaded.find(keys).equal(table.find(keys))
        assert list(loaded.items()) == list(table.items())
        assert len(set(loaded.insert(keys).tolist())) == len(loaded) == 60
    assert refused > 700


@pytest.mark.setups("host")
def test_damaged_fields_are_refused():
    vector = torch.zeros(3, dtype=torch.int64)
    wrong = [None, -1, 99, "?", "uuid", [], [vector] * 3, vector, {"_keys": 1}, torch.int8, int]
    tensor = HashTensor(["a", "b"], [1.0, 2.0])
    for thing in (tensor._table, HashMap([1]), tensor):
        load, (version, state) = thing.__reduce_ex__(2)
        for name, value in itertools.product(state, wrong):
            if (name, value) != ("values", None):
                with pytest.raises(ValueError, match="damaged"):
                    load(version, state | {name: value})
        with pytest.raises(ValueError, match="damaged"):
            load(version, None)


def test_tensors_that_overlap_are_refused():
    load, (version, state) = HashMap()._table.__reduce__()
    lines = state["parts"][0]
    with pytest.raises(ValueError, match="share memory"):
        load(version, state | {"parts": [lines, lines[1, :2]]})


def work(tensor, table, requests, replies):
    replies.put((tensor.is_shared(), table.is_shared()))
    requests.get()
    replies.put((tensor["a"].item(), table.find([1, 2]).tolist(), table.insert(9).item()))


@pytest.mark.setups("host")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_share_one_copy_and_change_only_their_own(method):
    context = mp.get_context(method)
    tensor, table = HashTensor(["a"], [0.0]), HashMap([1], capacity=9)
    queues = context.Queue(), context.Queue()
    worker = context.Process(
        target=work, args=(tensor.share_memory_(), table.share_memory_(), *queues), daemon=True
    )
    worker.start()
    assert queues[1].get(timeout=120) == (True, True)
    tensor["a"] = 5
    table.insert(2)
    queues[0].put("go")
    assert queues[1].get(timeout=120) == (5, [0, 1], 2)
    worker.join()
    assert list(table) == [1, 2]
