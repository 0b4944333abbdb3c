"""Pinion's loaders beside PyG's own code: its transforms, loaders and models, and trainers."""

import copy
import os
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import torch_pinion as pinion
from pyg_peer import import_pyg
from support import assert_same
from torch.utils.data import BatchSampler, DistributedSampler
from torch_pinion import CachedHashTensor, HashTensor

pytestmark = [pytest.mark.setups("unregistered"), pytest.mark.filterwarnings("ignore:Sparse")]

pyg = import_pyg()
Data, HeteroData, T = pyg.data.Data, pyg.data.HeteroData, torch.tensor
NeighborLoader, NeighborSampler = pinion.pyg.NeighborLoader, pinion.pyg.NeighborSampler
BUYS = ("user", "buys", "item")


def keyed(**more):
    """Its keys could be taken for positions. Each node's x is ten times its key."""
    x = HashTensor([2, 0, 1], [[20.0], [0.0], [10.0]])
    return Data(**{"x": x, "edge_index": T([[2, 0], [0, 1]])} | more)


def only(loader):
    (batch,) = loader
    return batch


# The data as it is now


def test_batches_follow_attributes_that_are_replaced_added_changed_and_deleted():
    data = keyed(y=T([2, 0, 1]), tags=["c", "a", "b"], edge_attr=T([5, 6]), old=T([1, 1, 1]))
    loader = NeighborLoader(data, [1], [1])
    assert only(loader).y.tolist() == [1, 0]
    data.x = HashTensor([0, 1, 2], [[0.5], [1.5], [2.5]])  # plain attributes now have this order
    data.y, data.tags[1], data.title = T([0, 1, 2]), "new", pd.Series(["t0", "t1", "t2"])
    data.edge_attr = data.edge_attr * 2
    del data.old
    batch = only(loader)
    assert (batch.x.tolist(), batch.y.tolist()) == ([[1.5], [0.5]], [1, 0])
    assert (batch.tags.tolist(), batch.title.tolist()) == (["new", "c"], ["t1", "t0"])
    assert (batch.edge_attr.tolist(), "old" in batch) == ([12], False)
    loader.data = keyed(y=T([7, 8, 9]))
    assert only(loader).y.tolist() == [9, 8]


@pytest.mark.parametrize("seed", [None, 0])
def test_persistent_workers_start_again_only_after_a_change(seed):
    data, options = keyed(y=T([2, 0, 1])), {"num_workers": 1, "persistent_workers": True}
    loader = NeighborLoader(data, [1], [1], seed=seed, transform=with_process, **options)
    assert only(loader).process == only(loader).process
    data.y = T([5, 6, 7])
    assert only(loader).y.tolist() == [7, 6]
    data.y += 1
    assert only(loader).y.tolist() == [8, 7]
    loader.node_sampler.num_neighbors = [0]
    assert only(loader).y.tolist() == [8]


def with_process(batch):
    return batch.update({"process": os.getpid()})


def test_changes_that_no_longer_fit_the_sampler_are_refused():
    loader = NeighborLoader(data := keyed(edge_attr=T([5, 6])), [1], [1])
    data.edge_index, data.edge_attr = T([[0], [1]]), T([6])
    with pytest.raises(ValueError, match="Make a new loader"):
        only(loader)
    data.x = torch.ones(4, 1)
    with pytest.raises(ValueError, match="3 keys, but x has 4 rows"):
        only(loader)


@pytest.mark.parametrize("name", ["knowledge", "ledger", "edge_cost", "has_edge", "isEdgeNew"])
def test_a_name_belongs_to_edges_only_if_a_word_of_it_says_so(name):
    data = Data(x=torch.ones(3, 1), edge_index=T([[1, 2, 0], [0, 1, 2]]), **{name: T([5, 6, 7])})
    expected = [5, 6] if name in ("knowledge", "ledger") else [5]
    assert only(NeighborLoader(data, [1], [0]))[name].tolist() == expected
    store = pinion.pyg.HashFeatureStore()
    for each in ("x", name):
        store.put_tensor(T([5, 6, 7]), attr_name=each, index=[0, 1, 2])
    assert (name in only(NeighborLoader((store, data), [1], [0]))) == (len(expected) == 2)


def test_settings_of_a_sampler_apply_and_a_copy_has_its_own():
    data = Data(edge_index=T([[1, 2, 3], [0, 0, 0]]), time=T([1, 2, 3]), num_nodes=4)
    first = NeighborSampler(data, [-1], time_attr="time")
    for settings, expected in [
        ({"num_neighbors": [1], "temporal_strategy": "last"}, [2]),
        (
            {"num_neighbors": pyg.sampler.NumNeighbors([3]), "replace": True, "time_window": 0},
            [2] * 3,
        ),
        ({"strictly_before": True}, [0, 1]),
        ({"subgraph_type": "induced", "seed": 5}, [0, 1, 2]),
    ]:
        sampler = copy.copy(first)
        loader = NeighborLoader(data, [0], [0], [3], neighbor_sampler=sampler)
        for name, value in settings.items():
            setattr(loader.node_sampler, name, value)
        assert only(loader).e_id.tolist() == expected
        loader.node_sampler = pickle.loads(pickle.dumps(sampler))
        assert only(loader).e_id.tolist() == expected
        loader.node_sampler = first
        assert only(loader).e_id.tolist() == [0, 1, 2]
    assert (first.num_neighbors.values, first.disjoint, first.replace) == ([-1], True, False)
    with pytest.raises(AttributeError, match="make another sampler"):
        first.time_attr = None
    with pytest.raises(ValueError, match="'uniform' or 'last'"):
        first.temporal_strategy = "first"


def test_the_store_copies_the_rows_of_every_put():
    store, buffer = pinion.pyg.HashFeatureStore(), torch.empty(1, 1)
    for key in range(3):
        store.put_tensor(buffer.fill_(key), attr_name="x", index=[key])
    assert store.get_tensor(attr_name="x", index=[0, 1, 2]).tolist() == [[0], [1], [2]]


# Epochs


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True},
        {"shuffle": True, "generator": torch.Generator()},
        {"sampler": [0]},
        {"sampler": DistributedSampler(range(1), 1, 0)},
        {"batch_sampler": BatchSampler([0], 1, False)},
    ],
    ids=lambda options: " ".join(options),
)
@pytest.mark.parametrize("part", ["sampler", "dataset"])  # as Lightning and Accelerate call them
def test_a_trainer_can_set_the_epoch_through_the_loaders_parts(options, part):
    star = Data(edge_index=torch.stack([torch.arange(99), torch.zeros(99).long()]), num_nodes=99)
    loader, samples = NeighborLoader(star, [5], [0], seed=0, **copy.deepcopy(options)), []
    for epoch in (0, 1, 0):
        getattr(loader, part).set_epoch(epoch)
        samples.append(only(loader).n_id.tolist())
    assert samples[0] == samples[2] != samples[1]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("distributed", [False, True])
def test_the_epoch_may_be_set_after_the_iterator_is_made(workers, distributed):
    """Lightning does so when it resumes a run."""
    data = Data(edge_index=torch.randint(9, (2, 300)), num_nodes=9)
    order = {"sampler": DistributedSampler(range(9), 1, 0)} if distributed else {"shuffle": True}
    loader = NeighborLoader(data, [3], seed=0, batch_size=3, num_workers=workers, **order)
    early = iter(loader)
    loader.sampler.set_epoch(2)
    assert len(early) == 3
    assert [each.e_id.tolist() for each in early] == [each.e_id.tolist() for each in loader]


# PyG's own code


def test_the_data_modules_use_pinions_loaders_with_its_sampler_only(monkeypatch):
    modules = pyg.data.lightning.datamodule
    monkeypatch.setattr(modules, "_pl_is_available", True)  # making loaders needs no Lightning
    data = keyed(y=T([2, 0, 1]), train_mask=T([False, False, True]))
    sampler = NeighborSampler(data, [1], seed=0)
    nodes = modules.LightningNodeData(
        data, input_val_nodes=[1], node_sampler=sampler, eval_loader_kwargs={"num_neighbors": [0]}
    )
    assert only(nodes.train_dataloader()).y.tolist() == [1, 0]
    assert only(nodes.val_dataloader()).y.tolist() == [1]
    assert hasattr(nodes.train_dataloader().sampler, "set_epoch")
    links = modules.LightningLinkData(
        data, T([[0], [1]]), T([4.0]), link_sampler=sampler, exclude_label_edges=True
    )
    batch = only(links.train_dataloader())
    assert (batch.e_id.tolist(), batch.edge_label.tolist()) == ([0], [4])
    other = modules.LightningNodeData(Data(num_nodes=1), node_sampler=object())
    assert type(other.train_dataloader()) is pyg.loader.NodeLoader


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("cache", [False, True])
def test_a_model_infers_layer_by_layer(sparse, cache):
    graph = Data(x=torch.randn(9, 3), edge_index=pyg.utils.coalesce(torch.randint(9, (2, 30))))
    model = pyg.nn.GraphSAGE(3, 4, 2).eval()
    given = pyg.transforms.ToSparseTensor()(graph) if sparse else graph
    got = model.inference(NeighborLoader(given, [-1], batch_size=4), cache=cache)
    torch.testing.assert_close(got, model(graph.x, graph.edge_index))
    with pytest.raises(ValueError, match="shuffle=False"):
        model.inference(NeighborLoader(given, [-1], shuffle=True, seed=0))
    with pytest.raises(ValueError, match="to_positions"):
        pyg.nn.GraphSAGE(1, 4, 2).eval().inference(NeighborLoader(keyed(), [-1]), cache=cache)


@pytest.mark.parametrize(
    ("more", "seeds"),
    [
        ({}, None),
        ({}, T([True, False, True])),
        ({"y": T([20, 0, 10])}, T([2])),
        ({"y": HashTensor([2], [20])}, T([2])),
        ({"y": CachedHashTensor(HashTensor([2, 0, 1], [20, 0, 10]), "cpu", 1)}, T([2])),
    ],
)
def test_pygs_own_loaders_are_refused_where_they_read_positions(more, seeds):
    sampler = NeighborSampler(data := keyed(), [1])
    data.update(more)  # after the sampler was made
    with pytest.raises(ValueError, match="to_positions"):
        list(pyg.loader.NodeLoader(data, sampler, seeds))
    if more:
        with pytest.raises(ValueError, match="the attribute 'y'"):
            list(pyg.loader.LinkLoader(data, sampler))


def test_pygs_own_loader_takes_keys_that_equal_their_places_in_the_input():
    data = keyed(y=HashTensor([0, 1, 2], [0, 10, 20]), edge_attr=T([5, 6]))
    batch = only(pyg.loader.NodeLoader(data, NeighborSampler(data, [1]), [0, 1], batch_size=2))
    assert batch.x.view(-1).tolist() == batch.y.tolist() == [0, 10, 20]


def test_graphs_without_edges():
    batch = only(NeighborLoader(Data(x=torch.ones(3, 1)), [2], batch_size=3))
    assert (batch.n_id.tolist(), "edge_index" in batch) == ([0, 1, 2], False)
    data = HeteroData(user={"num_nodes": 3}, item={"x": HashTensor([70, 80], [7.0, 8.0])})
    assert only(NeighborLoader(data, [2], ("item", [80])))["item"].x.tolist() == [8]
    data[BUYS].edge_label_index = T([[2], [80]])
    options = {"exclude_label_edges": [BUYS], "filter_negatives": True, "neg_sampling": "triplet"}
    labels = (BUYS, data[BUYS].edge_label_index)
    batch = only(pinion.pyg.LinkNeighborLoader(data, {BUYS: [2]}, labels, **options))
    assert batch["item"].x[batch["item"].dst_neg_index].tolist() == [7]


class SparseTensor:
    """The part of torch-sparse's class that a loader uses."""

    def __init__(self, row, col, value, sparse_sizes, is_sorted=False):
        self.coo, self.device = lambda: (row, col, value), lambda: row.device
        self.to_dense = torch.sparse_coo_tensor(
            torch.stack([row, col]), value, sparse_sizes
        ).to_dense


def as_torch_sparse(dense):
    return SparseTensor(*dense.nonzero().t(), dense[dense != 0], dense.shape)


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        torch.Tensor.to_sparse,
        as_torch_sparse,
    ],
)
@pytest.mark.parametrize("name", ["adj_t", "adj"])
@pytest.mark.parametrize("replace", [False, True])
def test_a_matrix_gives_the_batches_of_its_edge_index(convert, name, replace):
    dense = torch.rand(5, 8) * (torch.rand(5, 8) < 0.6)
    matrix = dense if name == "adj" else dense.t().contiguous()
    ends, batches = matrix.nonzero().t(), []
    for form in ({name: convert(matrix)}, {"edge_index": ends if name == "adj" else ends.flip(0)}):
        data = HeteroData(user={"x": torch.ones(5, 1)}, item={"x": torch.ones(8, 1)})
        data[BUYS].update(form | {"cost": matrix[matrix != 0]})
        loader = NeighborLoader(
            data, [2], ("item", [6, 1, 3]), replace=replace, seed=0, batch_size=3
        )
        batches.append(only(loader))
    ours, model = (each[BUYS] for each in batches)
    size = len(batches[1]["user"].n_id), 3
    expected = torch.zeros(size).index_put_(tuple(model.edge_index), model.cost, accumulate=True)
    assert_same(ours[name].to_dense(), expected if name == "adj" else expected.t())
    assert (sorted(ours.e_id), "edge_index" in ours) == (sorted(model.e_id), False)
    if convert is torch.Tensor.to_sparse_csr:
        assert_same(ours.cost, ours[name].values())


def test_a_matrix_on_keyed_nodes_is_refused():
    with pytest.raises(ValueError, match="to_positions before ToSparseTensor"):
        NeighborLoader(keyed(adj_t=torch.eye(3).to_sparse_csr()), [1])


# to_positions


def test_to_positions_keeps_each_node_with_its_rows_and_edges():
    data = keyed(y=T([2, 0, 1]), mask=HashTensor([1], [True]), train_idx=T([1, 2]), name="g")
    data.edge_cost, data.edge_label_index = HashTensor([1, 0], [6.0, 5.0]), [[1], [2]]
    data.born = pd.Series(np.array([2, 0, 1], "M8[s]"))
    plain = pinion.pyg.to_positions(data)
    assert {type(plain[name]) for name in ("x", "mask", "edge_cost", "key")} == {torch.Tensor}
    assert plain.key.tolist() == plain.y.tolist() == (plain.x.view(-1) / 10).tolist() == [2, 0, 1]
    for name in ("edge_index", "edge_label_index", "train_idx"):
        assert_same(plain.key[plain[name]], torch.as_tensor(data[name]))
    assert (plain.mask.tolist(), plain.edge_cost.tolist()) == ([False, False, True], [5, 6])
    assert (plain.born.tolist(), plain.name) == ([2 * 10**9, 0, 10**9], "g")
    assert isinstance(data.x, HashTensor)
    assert "key" not in data
    assert_same(pinion.pyg.to_positions(plain).key, plain.key)


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_reverse_edges_get_their_timestamps_or_are_refused(zone):
    times = pd.Series(pd.to_datetime([1, 2], unit="s")).dt.tz_localize(zone and "UTC")
    data = HeteroData(user={"num_nodes": 1}, item={"num_nodes": 2})
    data[BUYS].update({"edge_index": T([[0, 0], [0, 1]]), "gone": times.where([True, False])})
    data[BUYS].time = times.dt.tz_convert(zone) if zone else times
    plain = pyg.transforms.ToUndirected()(pinion.pyg.to_positions(data))
    assert isinstance(plain[BUYS].gone, np.ndarray)
    options = {"time_attr": "time", "strictly_before": True}
    batch = only(NeighborLoader(plain, [-1], "user", plain[BUYS].time[1:], **options))
    assert batch["rev_buys"].time.tolist() == [10**9]
    with pytest.raises(ValueError, match="its reverse has not"):
        NeighborLoader(pyg.transforms.ToUndirected()(data), [-1], "user", times[1:], **options)


def test_keys_that_are_strings_are_refused_where_pyg_would_mishandle_them():
    plain = pinion.pyg.to_positions(Data(edge_index=(["a"], ["b"])), ["a", "b"])
    with pytest.raises(TypeError, match="cannot put 'key' in a batch"):
        only(pyg.loader.NodeLoader(plain, NeighborSampler(plain, [1]), [0]))
    with pytest.raises(ValueError, match="set 'key' again"):
        only(NeighborLoader(pyg.transforms.VirtualNode()(plain), [1], [0]))


@pytest.mark.parametrize("count", [2, 3])
def test_a_frame_of_two_columns_has_an_edge_in_each_row(count):
    frame = pd.DataFrame({"from": [2, 2, 0], "to": [0, 1, 1]})[:count]
    plain = pinion.pyg.to_positions(keyed(edge_index=frame))
    assert plain.key[plain.edge_index].t().tolist() == frame.to_numpy().tolist()
    assert only(NeighborLoader(keyed(edge_index=frame), [-1], [0])).n_id.tolist() == [0, 2]


def test_transforms_work_on_the_positions_of_a_graph_of_strings():
    frame = pd.DataFrame({"user": [f"u{n % 7}" for n in range(30)], "item": np.arange(30) * 10**15})
    data = HeteroData(item={"x": HashTensor(frame.item[::-1], torch.rand(30, 2))})
    data[BUYS].edge_index, data[BUYS].price = (frame.user, frame.item), frame.item // 10**15
    plain = pinion.pyg.to_positions(data, node_keys={"user": frame.user.unique()})
    plain = pyg.transforms.NormalizeFeatures()(pyg.transforms.ToUndirected()(plain))
    split = pyg.transforms.RandomLinkSplit(
        0, 0.2, edge_types=BUYS, rev_edge_types=("item", "rev_buys", "user")
    )
    train = split(plain)[0]
    batch = only(NeighborLoader(train, [-1], "item", batch_size=30))
    users, items = batch[BUYS].edge_index
    rows = frame.iloc[batch[BUYS].price.numpy()]
    assert len(rows) == 24
    assert batch["user"].key[users.numpy()].tolist() == rows.user.tolist()
    assert batch["item"].key[items].tolist() == rows.item.tolist()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (keyed(key=T([1, 2, 3])), "'key' already"),
        (keyed(edge_label_index=T([[9], [0]])), "node 9 of edge_label_index"),
        (Data(edge_index=T([[10**15], [5]])), "node_keys"),
    ],
)
def test_to_positions_refuses_what_it_cannot_name(data, message):
    with pytest.raises(ValueError, match=message):
        pinion.pyg.to_positions(data)
