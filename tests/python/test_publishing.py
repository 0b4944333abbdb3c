"""A reader gives what the model gave when that version was published, however its rows changed."""

import copy
import ctypes
import pickle
import random
import threading

import numpy as np
import pandas as pd
import pytest
import torch
import torch_pinion as pinion
from key_kinds import KINDS, containers, make_keys
from safetensors.torch import load_file
from support import assert_same
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune
from torch_pinion.nn import HashEmbedding, HashEmbeddingBag
from torch_pinion.serving import Publisher, Reader

pytestmark = pytest.mark.tables

T = torch.tensor


def in_eval_mode(module, *arguments):
    was_training = module.training
    with torch.no_grad():
        result = module.eval()(*arguments)
    module.train(was_training)
    return result.cpu()


def quantised(module, bits):
    """A copy with the rows that quantising leaves."""
    if bits is None or module.num_embeddings == 0:
        return module
    own = copy.deepcopy(module)
    own.weight.data = module.table().quantize(bits).as_tensor().as_subclass(torch.Tensor)
    return own


def newest_file(folder):
    return max(folder.glob("*.safetensors"))


def filled(count=1000, width=8, **options):
    module = HashEmbedding(width, **options)
    module(torch.arange(count))
    return module


@pytest.mark.parametrize("seed", range(16))
def test_a_reader_equals_the_model_at_each_version(device, seed, tmp_path):
    rng = random.Random(seed)
    kind, bits = list(KINDS)[seed % len(KINDS)], rng.choice([None, None, 8, 4])
    dtypes = [torch.float32, torch.bfloat16, torch.float16] + [torch.float64] * (bits is None)
    options = {"device": device, "sparse": True, "min_count": rng.choice([1, 2])}
    options |= {"max_rows": rng.choice([None, 300]), "eviction": rng.choice(["lru", "lfu"])}
    padding = make_keys(kind, [4])[0]
    model = nn.ModuleDict(
        {
            "one": HashEmbedding(5, dtype=rng.choice(dtypes), **options),
            "bag": HashEmbeddingBag(16, rng.choice(["sum", "mean"]), **options),
            "tied": HashEmbeddingBag(5, "sum", True, padding_idx=padding, sparse=True),
        }
    )
    model["tied"].weight = model["one"].weight
    optimizer = pinion.optim.Adagrad(model.parameters(), 0.1, fused=rng.random() < 0.5)
    publisher, readers = Publisher(model, tmp_path, bits), [Reader(tmp_path) for _ in range(2)]
    everything, saved, version, parts = make_keys(kind, range(500)), model.state_dict(), 0, set()

    def draw(count):
        return make_keys(kind, [int(500 * rng.random() ** 2) for _ in range(count)])

    def check(reader):
        ids = rng.choice(containers(kind))(everything)
        assert_same(reader["one"](ids), in_eval_mode(quantised(model["one"], bits), ids))
        assert len(reader["one"]) == model["one"].num_embeddings
        bags = [[*draw(rng.choice([0, 3, 300])), None] for _ in range(4)]
        assert_same(reader["bag"](bags), in_eval_mode(quantised(model["bag"], bits), bags))
        arguments = ids, [0, 9, 9, 500], torch.rand(500)
        expected = in_eval_mode(quantised(model["tied"], bits), *arguments)
        assert_same(reader["tied"](*arguments), expected)

    for step in range(70):
        action, module = rng.random(), model[rng.choice(["one", "bag"])]
        if action < 0.35 or step < 5:
            count = 200 if step < 5 else 12
            (model["one"](draw(count)).sum() + model["bag"]([draw(count)]).sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
        elif action < 0.42:
            module.erase(draw(6))
        elif action < 0.46:
            module.expire(rng.randrange(3, 25))
        elif action < 0.54:
            module.update(draw(5), torch.randn(5, module.embedding_dim))
        elif action < 0.58:
            module.weight.data[: rng.randrange(4)] += 1
        elif action < 0.61:
            saved = copy.deepcopy(model.state_dict())
        elif action < 0.63 and step > 30:
            model.load_state_dict(saved)
        elif action < 0.65:
            publisher.close()
            publisher = Publisher(model, tmp_path, bits)
        else:
            assert publisher.publish() == (version := version + 1)
            parts.add(newest_file(tmp_path).name.split(".")[1])
            for reader in readers[: rng.choice([1, 1, 2])]:
                assert reader.refresh() == reader.version == reader.newest == version
                check(reader)
    assert publisher.publish() == version + 1
    check(Reader(tmp_path))
    assert parts == {"base", "delta"}


def by_optimizer(make):
    def write(module):
        module([3, 4]).sum().backward()
        make(module.parameters()).step()

    return write


def without_gradient(write):
    return torch.no_grad()(write)


def through_a_kept(alias_of):
    def write(module):
        alias = alias_of(module)
        yield
        alias[3] += 1

    return write


def through_an_address(module):
    address = module.weight.data_ptr()
    yield
    yield
    ctypes.c_float.from_address(address).value = 9


WRITES = {
    "dense Adam": by_optimizer(torch.optim.Adam),
    "fused AdamW": by_optimizer(lambda each: torch.optim.AdamW(each, fused=True)),
    "Pinion's, dense": by_optimizer(lambda each: pinion.optim.SGD(each, 1, weight_decay=0.1)),
    "in place": without_gradient(lambda module: module.weight.clamp_(-1, 1)),
    "data": lambda module: module.weight.data.clamp_(-1, 1),
    "a view's data": without_gradient(lambda module: module.weight[3].data.zero_()),
    "view_as": without_gradient(lambda module: module.weight.view_as(module.weight).data.neg_()),
    "array": lambda module: module.weight.detach().numpy().fill(2),
    "storage": lambda module: module.weight.untyped_storage().fill_(0),
    "state_dict": lambda module: module.state_dict()["weight"].numpy().fill(2),
    "assignment": lambda module: setattr(module.weight, "data", torch.ones(1000, 8)),
    "initializer": lambda module: nn.init.uniform_(module.weight),
    "same ids loaded": lambda module: module.load_state_dict(filled().state_dict()),
    "assigned load": lambda module: module.load_state_dict(filled().state_dict(), assign=True),
    "vector": lambda module: nn.utils.vector_to_parameters(torch.ones(8000), module.parameters()),
    "dtype": lambda module: module.half(),
    "follow": lambda module: module.follow(filled(1100)),
    "reset": lambda module: module.reset_parameters(),
    "padding": lambda module: setattr(module, "padding_idx", 3),
    "wider keys": lambda module: (module.erase([3]), module([0.5])),
    "compiled": without_gradient(
        lambda module: torch.compile(lambda each: each.mul_(2), backend="aot_eager")(module.weight)
    ),
    "kept array": through_a_kept(lambda module: module.weight.detach().numpy()),
    "kept data": through_a_kept(lambda module: module.weight.data),
    "kept address": through_an_address,
}


@pytest.mark.parametrize("how", WRITES)
def test_any_write_is_published(how, tmp_path):
    module, ids = filled(), torch.arange(1100)
    publisher = Publisher(module, tmp_path)
    publisher.publish()
    reader, before = Reader(tmp_path), in_eval_mode(module, ids)
    writing = WRITES[how](module)
    for _ in writing if how.startswith("kept") else ():
        publisher.publish()
    del writing
    assert publisher.publish() == reader.refresh()
    assert_same(reader[""](ids), in_eval_mode(module, ids))
    assert not reader[""](ids).float().equal(before)


def test_rows_in_the_users_own_memory_and_inference_tensors_are_published(tmp_path):
    rows = np.ones((500, 4), np.float32)
    with torch.inference_mode():
        frozen = HashEmbedding.from_pretrained(range(500), torch.ones(500, 4))
    own = HashEmbedding.from_pretrained(range(500), torch.from_numpy(rows))
    publisher = Publisher(nn.ModuleList([own, frozen]), tmp_path)
    for value in (2, 3, 4):
        rows[7] = value
        with torch.inference_mode():
            frozen.weight[7] = value
        publisher.publish()
        assert [table(7).tolist() for table in Reader(tmp_path).values()] == [[value] * 4] * 2


@pytest.mark.parametrize("fused", [False, True])
def test_a_delta_has_only_changed_rows_and_removed_ids(fused, tmp_path):
    module = filled(sparse=True, max_rows=1000)
    sparse = pinion.optim.Adam(module.parameters(), 0.1, fused=fused)
    optimizer = pinion.optim.Combined([sparse, torch.optim.SGD(nn.Linear(1, 1).parameters())])
    address = torch.Tensor.data_ptr(module.state_dict()["weight"])
    publisher = Publisher(module, tmp_path)
    publisher.publish()
    # As a C++ extension would write, with no trace but the row itself.
    ctypes.c_float.from_address(address + 500 * 32).value = 9
    module([5, 5, 7, 2000, 2001]).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    module.erase([2001, 8, 9])
    module([9])
    module.stats(), module.keys(), module.table(), repr(module), in_eval_mode(module, [1])
    publisher.publish()
    delta = load_file(newest_file(tmp_path))
    assert sorted(delta.pop("table.0.removed").tolist()) == [0, 1, 8]
    assert sorted(delta["table.0.keys"].tolist()) == [5, 7, 9, 500, 2000]
    assert_same(delta["table.0.values"], in_eval_mode(module, delta["table.0.keys"]))
    publisher.publish()
    assert load_file(newest_file(tmp_path)) == {}


@pytest.mark.parametrize("rows", [range(300, 427), [777]])
def test_writes_that_leave_no_trace_are_in_the_next_version(rows, tmp_path):
    module = filled()
    address = torch.Tensor.data_ptr(module.state_dict()["weight"])  # as a C++ extension gets it
    publisher, ids = Publisher(module, tmp_path), torch.arange(1000)
    publisher.publish()
    for written in (rows, [3]):
        for row in written:
            ctypes.c_float.from_address(address + row * 32).value = 9
        publisher.publish()
        assert ".delta." in str(newest_file(tmp_path))
        assert_same(Reader(tmp_path)[""](ids), in_eval_mode(module, ids))


def test_two_publishers_of_one_model_each_get_every_change(tmp_path):
    module = filled()
    publishers = [Publisher(module, tmp_path / name) for name in "ab"]
    for step in range(6):
        module.update([step], torch.full((1, 8), 1.0 * step))
        module.erase([100 + step])
        publishers[step % 2].publish()
        ids = torch.arange(200)
        assert_same(Reader(tmp_path / "ab"[step % 2])[""](ids), in_eval_mode(module, ids))


def test_a_served_table_takes_what_its_module_takes(tmp_path):
    tables = {"tags": HashEmbeddingBag(3), "a.b": HashEmbeddingBag(2, "sum")}
    model = nn.ModuleDict({"sparse": pinion.nn.HashEmbeddingBagCollection(tables)})
    model["floats"], model["unused"] = HashEmbedding(2, dtype=torch.cfloat), HashEmbedding(4)
    model["sparse"]({"tags": [["x", "y"]], "a.b": [[1, 2]]})
    model["floats"](T([0.1, 2.0]))
    Publisher(model, tmp_path).publish()
    reader = Reader(tmp_path)
    jagged = torch.nested.nested_tensor_from_jagged(T([2, 1, 9]), T([0, 1, 3]))
    calls = {
        "sparse.tables.tags": [pd.Series([["x"], None, ["y", "z"]]), np.array([["x", "y"]])],
        "sparse.tables.a_2e_b_": [jagged, T([[1.0, 2.5, torch.nan]]), torch.empty(0, 2)],
        "floats": [0.1, [[2, None]], T([0.1], dtype=torch.float64), T([2 + 0j]), [2**70], []],
        "unused": [["a"], [1.5], T(3)],
    }
    assert list(reader) == list(calls)
    for name, inputs in calls.items():
        for ids in inputs:
            assert_same(reader[name](ids), in_eval_mode(model.get_submodule(name), ids))
    assert_same(reader["floats"](jagged).values(), in_eval_mode(model["floats"], [2, 1, 9]))
    with pytest.raises(TypeError, match="table of strings"):
        reader["sparse.tables.tags"]([[1]])
    with pytest.raises(TypeError, match="is no bag"):
        reader["floats"]([1], [0])
    with pytest.raises(ValueError, match="offsets"):
        reader["sparse.tables.tags"](["x"], [3])
    with pytest.raises(KeyError, match=r"no table 'tags'.*'sparse.tables.tags'"):
        reader["tags"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_file_is_served_with_zeros_for_missing_keys(kind, tmp_path):
    keys, ids = make_keys(kind, range(30)), make_keys(kind, [3, 50, 29, 3])
    table = pinion.HashTensor(keys, torch.randn(30, 2, 3))
    for saved in (table, table.quantize(4), table.to(torch.int16)):
        pinion.save_file(saved, tmp_path / "file")
        reader = Reader(tmp_path / "file")
        assert (reader.refresh(), list(reader), len(reader[""])) == (1, [""], 30)
        assert_same(reader[""](ids), saved.get(ids, 0))
        if saved.dtype.is_floating_point:
            assert_same(reader[""].pool([ids], mode="sum")[0], sum(saved.get(ids, 0).unbind()))
    grown = pinion.HashMap(keys)
    grown.erase(keys[3:4])
    pinion.save_file(grown, tmp_path / "file")
    assert Reader(tmp_path / "file")[""].find(ids).tolist() == [-1, -1, 29, -1]
    with pytest.raises(TypeError, match="stores no rows"):
        Reader(tmp_path / "file")[""](ids)


def test_a_reader_can_be_pickled_and_compiled_around_but_not_traced(tmp_path):
    bag = HashEmbeddingBag.from_pretrained([1, 2], [[1.0], [2.0]], mode="sum")
    Publisher(bag, tmp_path).publish()
    reader, ids = Reader(tmp_path), T([[1, 2]])
    table = pickle.loads(pickle.dumps(reader[""]))
    assert [table.pool(ids).item(), table.pool(ids, mode="mean").item()] == [3, 1.5]
    with pytest.raises(TypeError, match="Pass its reader"):
        pickle.dumps(reader.snapshot()[""])

    class Model(nn.Module):
        def forward(self, ids):
            return table(ids) * 2

    assert torch.compile(Model(), backend="eager")(ids).item() == 6
    for trace in (
        lambda: torch.export.export(Model(), (ids,), strict=False),
        lambda: make_fx(lambda own: table.find(own))(ids),
        lambda: torch.func.functionalize(table)(ids),
        lambda: torch.func.grad(lambda x: (table([[1]]) * x).sum())(T(1.0)),
        lambda: torch.vmap(table.find)(ids),
    ):
        with pytest.raises((RuntimeError, TypeError), match="a reader"):
            trace()


def test_what_cannot_be_published_is_refused_and_the_last_version_stays(tmp_path):
    module = filled()
    for arguments, error, message in [
        ((nn.Linear(1, 1), tmp_path), ValueError, "no HashEmbedding"),
        ((module.table(), tmp_path), TypeError, "takes a module"),
        ((module, tmp_path, 16), ValueError, "8, 4 or None"),
        ((module, ""), ValueError, "empty"),
        ((module, __file__), OSError, "test_publishing"),
    ]:
        with pytest.raises(error, match=message):
            Publisher(*arguments)
    publisher = Publisher(nn.ModuleDict({"users": module}), tmp_path, bits=8)
    publisher.publish()
    module.update([5, 6], T([[1.0] * 8, [torch.inf] * 8]))
    with pytest.raises(ValueError, match=r"(?s)key 6 is not finite.*'users'"):
        publisher.publish()
    module.erase([6])
    assert publisher.publish() == 2
    assert Reader(tmp_path)["users"]([5, 6]).tolist() == [[1] * 8, [0] * 8]
    prune.random_unstructured(module, "weight", 0.5)
    with pytest.raises(RuntimeError, match=r"'users'.*stand-in"):
        publisher.publish()
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.deepcopy(publisher)


def test_lookups_see_one_version_while_others_train_publish_and_refresh(tmp_path):
    ids = torch.arange(100)
    model = nn.ModuleList(filled(3000, 4, init_std=0, sparse=True) for _ in range(2))
    optimizer = pinion.optim.SGD(model.parameters(), 1, fused=True)
    publisher, stops, faults = Publisher(model, tmp_path), threading.Event(), []
    publisher.publish()
    reader, seen = Reader(tmp_path), set()

    def train():
        sum(table(ids).sum() for table in model).backward()
        optimizer.step()

    def serve():
        snapshot = reader.snapshot()
        (value,) = torch.cat([table(ids) for table in snapshot.values()]).unique().tolist()
        seen.add(value)
        assert len(reader["0"](ids).unique()) == 1

    def repeat(action):
        try:
            while not stops.is_set():
                action()
        except Exception as error:
            faults.append(error)

    actions = [train, serve, reader.refresh, reader.refresh]
    threads = [threading.Thread(target=repeat, args=[action]) for action in actions]
    for thread in threads:
        thread.start()
    while publisher.publish() < 100 or (len(seen) < 10 and not faults):
        pass
    stops.set()
    for thread in threads:
        thread.join()
    assert faults == []
    assert publisher.publish() == reader.refresh()
    assert_same(reader["1"](ids), in_eval_mode(model[1], ids))
