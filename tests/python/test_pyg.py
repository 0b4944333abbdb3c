import copy

import numpy as np
import pytest
import torch
import torch_pinion as pinion
from pyg_peer import import_pyg
from support import ROOT, assert_same, path_with, run_python, run_script

pytestmark = pytest.mark.setups("unregistered")


@pytest.fixture
def pyg():
    return import_pyg()


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_node_loaders_give_the_rows_of_raw_ids(start):
    run_script(
        ROOT / "tests/python/node_loaders.py", start, PYTHONPATH=path_with(ROOT / "benchmarks")
    )


def test_a_worker_does_not_take_keys_for_positions(pyg):
    x = pinion.HashTensor([1, 2, 0], [[10.0], [20.0], [0.0]])
    data = pyg.data.Data(x=x, edge_index=torch.empty(2, 0, dtype=torch.int64))
    sampler = pinion.pyg.NeighborSampler(data, [1])
    (batch,) = pyg.loader.NodeLoader(data, sampler, [1, 2], batch_size=2, num_workers=1)
    assert batch.x.tolist() == [[10], [20]]


def test_set_epoch_reaches_running_workers(pyg):
    data = pyg.data.Data(edge_index=torch.stack([torch.arange(99), torch.zeros(99).long()]))
    data.num_nodes = 99
    sampler = pinion.pyg.NeighborSampler(data, [5], seed=0)
    loader = pyg.loader.NodeLoader(data, sampler, [0], num_workers=1, persistent_workers=True)
    samples = []
    for epoch in (0, 1, 0):
        sampler.set_epoch(epoch)
        samples.append([batch.n_id.tolist() for batch in loader])
    assert samples[0] == samples[2] != samples[1]


@pytest.mark.usefixtures("pyg")
def test_the_store_adds_replaces_and_removes_by_key():
    store, given = pinion.pyg.HashFeatureStore(), torch.tensor([[1.0], [2.0]])
    store.put_tensor(given, "user", "x", np.array(["a", "b"]))
    store.update_tensor(np.array([[3], [4]], np.float32), "user", "x", ["c", "a"])
    with pytest.raises(ValueError, match="rows of shape"):
        store.put_tensor(torch.ones(1, 2), "user", "x", ["a"])
    assert_same(store["user", "x", ["a", "b", "c", "?"]], torch.tensor([[4, 2, 3, torch.nan]]).t())
    assert given.tolist() == [[1], [2]]
    assert store.get_tensor_size("user", "x") == (3, 1)
    assert store.get_tensor_size("item", "x") is None
    assert [(attr.group_name, attr.attr_name) for attr in store.get_all_tensor_attrs()] == [
        ("user", "x")
    ]

    store.put_tensor(pinion.HashTensor([9], [7]), attr_name="y", index=None)
    assert store.get_tensor(attr_name="y", index=9) == 7
    del store["user", "x"]
    with pytest.raises(KeyError, match="no attribute 'x'"):
        store["user", "x", ["a"]]


def test_pinion_does_not_import_pyg_by_itself():
    run_python("import sys; pinion.data.Prefetcher; assert 'torch_geometric' not in sys.modules")


@pytest.mark.usefixtures("pyg")
def test_the_store_grows_in_place_and_never_changes_a_table_that_it_gave_out():
    store, model, given_out, blocks = pinion.pyg.HashFeatureStore(), {}, [], set()
    for step in range(300):
        keys = torch.randperm(1000)[:5].tolist()
        store.put_tensor(torch.full((5,), step), attr_name="x", index=keys)
        model |= dict.fromkeys(keys, step)
        assert store.get_tensor(attr_name="x", index=list(model)).tolist() == list(model.values())
        blocks.add(store._tables[None, "x"].as_tensor().untyped_storage())
        if step % 100 == 50:
            given_out.append((store.get_tensor(attr_name="x", index=None), dict(model)))
            given_out.append(
                (copy.deepcopy(store).get_tensor(attr_name="x", index=None), dict(model))
            )
    assert len(blocks) < 30
    for table, then in given_out:
        assert dict(zip(table.keys().tolist(), table.tolist(), strict=True)) == then
