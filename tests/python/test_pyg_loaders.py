"""`NeighborLoader` and `LinkNeighborLoader`. The model is the graph that each batch came from."""

import collections
import importlib
import itertools
import random

import numpy as np
import pandas as pd
import pytest
import torch
import torch_pinion as pinion
from key_kinds import as_python, make_keys
from pyg_peer import import_pyg
from support import ROOT, path_with, run_script

pytestmark = pytest.mark.setups("unregistered")

pyg = import_pyg()
T = torch.tensor
BUYS, SOLD = ("user", "buys", "item"), ("item", "rev_buys", "user")
NODES, EDGES = 12, 40


class World:
    """Each attribute of a node or an edge is a function of its position."""

    def __init__(self, rng, typed, naming):
        self.typed, self.naming = typed, naming
        self.types, self.kinds = (["user", "item"], [BUYS, SOLD]) if typed else ([None], [None])
        kind = rng.choice(["int", "str", "timestamp"])
        self.keys = {
            name: list(range(NODES))
            if naming == "positions"
            else make_keys(kind, rng.sample(range(99), NODES))
            for name in self.types
        }
        self.ends = {each: torch.randint(NODES, (2, EDGES)) for each in self.kinds}
        self.graph = pyg.data.HeteroData() if typed else pyg.data.Data()
        store, rows = pinion.pyg.HashFeatureStore(), torch.arange(NODES)
        for name, keys in self.keys.items():
            own = self.at(self.graph, name)
            own.y, own.born, own.title = (
                rows * 2,
                rows % 5,
                pd.Series([f"t{n}" for n in range(NODES)]),
            )
            table = pinion.HashTensor(keys, rows.float().view(-1, 1))
            own.x = {"table": table, "cache": pinion.CachedHashTensor(table, "cpu", 3)}.get(
                naming, table.as_tensor()
            )
            for attribute in ("x", "y", "born"):
                order = rows if attribute == "x" else rows.flip(0)
                store.put_tensor(
                    own[attribute][order] if naming == "store" else order,
                    name,
                    attribute,
                    [keys[i] for i in order],
                )
        for each, ends in self.ends.items():
            own = self.at(self.graph, each)
            own.edge_index = self.named(each, ends)
            own.edge_attr, own.edge_time = torch.arange(EDGES) * 3, np.arange(EDGES).astype("M8[D]")
        self.data = (store, self.graph) if naming == "store" else self.graph
        listed = self.keys if typed else self.keys[None]
        self.options = {"node_keys": listed} if naming == "node_keys" else {}

    def at(self, data, group):
        return data[group] if self.typed else data

    def end_types(self, kind):
        return kind[::2] if self.typed else (None, None)

    def named(self, kind, ends):
        if self.naming == "positions":
            return ends
        return [
            [self.keys[name][i] for i in row]
            for name, row in zip(self.end_types(kind), ends, strict=True)
        ]

    def positions(self, batch, name):
        return T(
            [self.keys[name].index(key) for key in as_python(self.at(batch, name).n_id)]
        ).long()

    def check(self, batch, options, limits):
        at = {name: self.positions(batch, name) for name in self.types}
        for name, rows in at.items():
            own = self.at(batch, name)
            assert (own.x.view(-1).tolist(), own.y.tolist()) == (rows.tolist(), (rows * 2).tolist())
            assert self.naming == "store" or own.title.tolist() == [f"t{n}" for n in rows]
            assert own.num_nodes == len(rows)
        for kind, ends in self.ends.items():
            own, (source, target) = self.at(batch, kind), self.end_types(kind)
            row, column = own.edge_index
            pairs = torch.stack([at[source][row], at[target][column]])
            if options["subgraph_type"] == "bidirectional":
                back = self.at(batch, self.kinds[::-1][self.kinds.index(kind)]).edge_index
                assert {*map(tuple, own.edge_index.t().tolist())} == {
                    *map(tuple, back.flip(0).t().tolist())
                }
                continue
            assert pairs.equal(ends[:, own.e_id])
            if self.naming != "store":
                assert own.edge_attr.equal(own.e_id * 3)
                assert own.edge_time.view(np.int64).tolist() == own.e_id.tolist()
            if limits is not None:
                times = own.e_id if options["time_attr"] == "edge_time" else pairs[0] % 5
                assert (times <= limits[self.at(batch, target).batch[column]]).all()
            elif options["subgraph_type"] == "induced" and not options["disjoint"]:
                inside = torch.isin(ends[0], at[source]) & torch.isin(ends[1], at[target])
                assert sorted(own.e_id.tolist()) == inside.nonzero().view(-1).tolist()


def draw_case(seed, count):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    world = World(
        rng, seed % 2 == 1, ["positions", "table", "cache", "node_keys", "store"][seed % 5]
    )
    options = {
        "subgraph_type": rng.choice(["directional", "induced", "bidirectional"]),
        "disjoint": rng.random() < 0.3,
        "replace": rng.random() < 0.3,
        "time_attr": rng.choice(
            [None, None, "born", "born" if world.naming == "store" else "edge_time"]
        ),
        "batch_size": 4,
        "shuffle": True,
    }
    limits = torch.randint(5 if options["time_attr"] == "born" else EDGES, (count,))
    times = (
        limits.numpy().astype("M8[D]").astype("M8[s]")
        if options["time_attr"] == "edge_time"
        else limits
    )
    return rng, world, options, *((limits, times) if options["time_attr"] else (None, None))


@pytest.mark.parametrize("seed", range(60))
def test_node_batches_hold_the_rows_and_edges_of_their_nodes(seed):
    chosen = torch.arange(NODES) if seed % 3 == 0 else T([1, 4, 5, 7, 10])
    _, world, options, limits, times = draw_case(seed, len(chosen))
    name, mask = world.types[0], torch.isin(torch.arange(NODES), chosen)
    given = [None, mask, [world.keys[name][i] for i in chosen]][seed % 3]
    inputs = (name, given) if world.typed else given
    seen = []
    for batch in pinion.pyg.NeighborLoader(
        world.data, [2, 2], inputs, times, **options, **world.options
    ):
        own = world.at(batch, name)
        picked = torch.searchsorted(chosen, own.input_id) if given is mask else own.input_id
        assert world.positions(batch, name)[: own.batch_size].equal(chosen[picked])
        assert times is None or (own.seed_time == times[picked.numpy()]).all()
        world.check(batch, options, None if limits is None else limits[picked])
        seen += picked.tolist()
    assert sorted(seen) == list(range(len(chosen)))


@pytest.mark.parametrize("seed", range(60))
def test_link_batches_hold_their_edges_and_negatives(seed):
    rng, world, options, limits, times = draw_case(seed, 7)
    kind, ends = world.kinds[0], torch.randint(NODES, (2, 7))
    mode, amount = rng.choice(
        [(None, 0), ("binary", 0.5), ("binary", 2), ("triplet", 1), ("triplet", 3)]
    )
    options["neg_sampling"] = mode and {"mode": mode, "amount": amount}
    inputs = (kind, world.named(kind, ends)) if world.typed else world.named(kind, ends)
    labels = None if mode == "triplet" else pd.Series(np.arange(7) + 1.0)
    for batch in pinion.pyg.LinkNeighborLoader(
        world.data, [2, 2], inputs, labels, times, **options, **world.options
    ):
        ids, names = world.at(batch, kind).input_id, world.end_types(kind)
        if mode == "triplet":
            sources, targets = (world.at(batch, name) for name in names)
            places = sources.src_index, targets.dst_pos_index
            assert targets.dst_neg_index.shape == (len(ids), amount)[: 1 + (amount > 1)]
            negatives = targets.dst_neg_index.view(len(ids), -1).t().flatten()
        else:
            own = world.at(batch, kind)
            places, negatives = (
                own.edge_label_index[:, : len(ids)],
                own.edge_label_index[1, len(ids) :],
            )
            assert own.edge_label.tolist() == (ids + 1).tolist() + [0] * int(
                np.ceil(len(ids) * amount)
            )
        for name, place, expected in zip(names, places, ends[:, ids], strict=True):
            assert world.positions(batch, name)[place].equal(expected)
        if options["time_attr"] == "born":
            born = world.positions(batch, names[1])[negatives] % 5
            assert (born <= limits[ids].repeat(3)[: len(born)]).all()
        world.check(batch, options, None if limits is None else limits[ids])


def small(**more):
    x = pinion.HashTensor([2, 0, 1], [[10.0], [20.0], [30.0]])
    return pyg.data.Data(**{"x": x, "edge_index": T([[2, 0], [0, 1]])} | more)


def test_negatives_follow_their_weights_in_the_order_of_the_keys():
    for weight in (T([3.0, 0, 1]), pinion.HashTensor([1, 2], [1.0, 3.0])):
        sampling = pyg.sampler.NegativeSampling("triplet", 4000, dst_weight=weight)
        (batch,) = pinion.pyg.LinkNeighborLoader(
            small(), [0], T([[2], [0]]), neg_sampling=sampling, seed=0
        )
        counts = collections.Counter(batch.n_id[batch.dst_neg_index].view(-1).tolist())
        assert counts.keys() == {1, 2}
        assert abs(counts[1] - 1000) < 140  # five standard deviations


def test_a_mask_or_edge_weights_in_a_table_are_read_by_key():
    data = small(edge_weight=pinion.HashTensor([1, 0], [1.0, 0.0]))
    mask = pinion.HashTensor([1, 0], [True, False])
    (batch,) = pinion.pyg.NeighborLoader(data, [1, 1], mask, weight_attr="edge_weight")
    assert (batch.n_id.tolist(), batch.edge_weight.tolist()) == ([1, 0], [1])


def test_weights_and_node_types_without_edges():
    data = pyg.data.HeteroData()
    data["shop"].x = pinion.HashTensor([70, 80], [[1.0], [2.0]])
    data[BUYS].edge_index, data[BUYS].w = T([[0, 1], [0, 0]]), T([0.0, 1.0])
    (batch,) = pinion.pyg.NeighborLoader(data, [2], ("shop", [80]))
    assert batch["shop"].x.tolist() == [[2]]
    (batch,) = pinion.pyg.NeighborLoader(data, [2], "item", weight_attr="w")
    assert batch["user"].n_id.tolist() == [1]


@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
def test_other_stores_are_read_by_position(layout):
    testing = importlib.import_module("torch_geometric.testing")
    features, graph = testing.MyFeatureStore(), testing.MyGraphStore()
    features.put_tensor(T([5, 6, 7]), group_name=None, attr_name="x", index=None)
    ends = {"coo": ([0, 2], [1, 1]), "csr": ([0, 1, 1, 2], [1, 1]), "csc": ([0, 2], [0, 0, 2, 2])}
    graph.put_edge_index(tuple(map(T, ends[layout])), None, layout, size=(3, 3))
    (batch,) = pinion.pyg.NeighborLoader((features, graph), [-1], T([1]))
    assert batch.x.tolist() == [6, 5, 7]


def test_transforms_see_keys():
    seen = []
    options = {
        "transform": lambda batch: batch.n_id,
        "transform_sampler_output": lambda out: seen.append(out.node) or out,
    }
    (ids,) = pinion.pyg.NeighborLoader(small(), [1], [1], **options)
    assert ids.tolist() == seen[0].tolist() == [1, 0]


@pytest.mark.filterwarnings("error::UserWarning")
def test_pygs_link_loader_takes_the_sampler():
    sampler = pinion.pyg.NeighborSampler(small(), [1])
    (batch,) = pyg.loader.LinkLoader(small(), sampler, T([[1], [2]]), neg_sampling_ratio=1)
    assert batch.x[batch.edge_label_index[:, 0]].tolist() == [[30], [10]]
    assert batch.edge_label.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (small(edge_index=T([[2], [9]])), {}, "node 9 of edge_index is not among the keys"),
        (small(), {"input_nodes": [9]}, "node 9 of input_nodes"),
        (small(), {"input_nodes": T([True])}, "mask of shape"),
        (small(x=torch.ones(3, 1)), {"input_nodes": [-1]}, "not a position"),
        (small(x=torch.ones(2, 1)), {}, "node 2 of edge_index is not a position"),
        (small(x=torch.ones(2, 1)), {"node_keys": [0, 1, 2]}, "x has 2 rows"),
        (small(x=None, edge_index=[["a"], ["b"]]), {}, "node_keys"),
        (small(), {"input_time": [1, 2, 3]}, "needs time_attr"),
        (small(), {"time_attr": "t"}, "neither nodes nor edges"),
        (small(t=T([1, 2])), {"time_attr": "t"}, "input_time is needed"),
        (small(t=T([1, 2])), {"time_attr": "t", "input_time": [1]}, "length of the inputs"),
        (small(), {"weight_attr": "w"}, "not an attribute"),
    ],
)
def test_bad_input_is_refused_before_the_first_batch(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pinion.pyg.NeighborLoader(data, [1], **options)


def test_a_seeded_run_is_the_same_however_it_is_loaded():
    script = ROOT / "tests/python/link_loaders.py"
    run_script(script, PYTHONPATH=path_with(ROOT / "benchmarks"))


def test_the_example_beats_popularity(tmp_path):
    """Each user keeps to one of ten groups of films, which are all as popular."""
    rng = np.random.default_rng(0)
    users = rng.integers(300, size=6000)
    ratings = {"userId": users * 10**15, "movieId": users % 10 * 1000 + rng.integers(20, size=6000)}
    pd.DataFrame(ratings | {"timestamp": itertools.islice(itertools.count(), 6000)}).to_csv(
        tmp_path / "r.csv"
    )
    output = run_script(ROOT / "examples/predict_links.py", tmp_path / "r.csv").stdout
    ours, popular = (float(part.split()[-1]) for part in output.split(","))
    assert ours > 2 * popular
