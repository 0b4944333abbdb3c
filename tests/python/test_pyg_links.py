"""`exclude_label_edges` and `filter_negatives`, against brute force and arithmetic."""

import collections
import itertools
import random
import warnings

import numpy as np
import pytest
import torch
import torch_pinion as pinion
from pyg_peer import import_pyg
from test_sampler_model import assert_odds

pytestmark = pytest.mark.setups("unregistered")

pyg = import_pyg()
Loader = pinion.pyg.LinkNeighborLoader
T = torch.tensor
BUYS, VIEWS = ("user", "buys", "item"), ("user", "views", "item")
SOLD, KNOWS = ("item", "rev_buys", "user"), ("user", "knows", "user")
NODES = 6


class Graph:
    """An edge is (source, target, time), of positions. Node i has the key names[i]."""

    def __init__(self, rng, typed, most_edges):
        self.typed, self.kinds = typed, [BUYS, VIEWS, SOLD, KNOWS] if typed else [KNOWS]
        self.names = rng.choice([range(NODES), range(NODES)[::-1], [f"n{i}" for i in range(NODES)]])
        self.data = pyg.data.HeteroData() if typed else pyg.data.Data()
        self.clock = rng.choice([T, lambda ns: T(ns).float(), lambda ns: np.array(ns, "M8[s]")])
        self.edges = {
            kind: self.random_edges(rng, rng.randint(7, most_edges)) for kind in self.kinds
        }
        for kind, edges in self.edges.items():
            own = self.at(self.data, kind)
            own.edge_index, own.edge_time = self.columns(edges)
            own.edge_weight = torch.rand(len(edges)) ** 8 + 1e-9
        keys = list(self.names)
        self.options = {"node_keys": {"user": keys, "item": keys} if typed else keys}

    def random_edges(self, rng, count):
        return [
            (rng.randrange(NODES), rng.randrange(NODES), rng.randrange(8)) for _ in range(count)
        ]

    def at(self, data, group):
        return data[group] if self.typed else data

    def columns(self, edges):
        sources, targets, times = zip(*edges, strict=True)
        return [[self.names[i] for i in ends] for ends in (sources, targets)], self.clock(
            list(times)
        )

    def loader(self, fanouts, kind, labels, timed, **options):
        ends, times = self.columns(labels)
        options |= {"time_attr": "edge_time", "edge_label_time": times} if timed else {}
        given = (kind, ends) if self.typed else ends
        return Loader(self.data, fanouts, given, batch_size=3, **options, **self.options)

    def positions(self, batch, name):
        return [self.names.index(key) for key in self.at(batch, name).n_id.tolist()]


@pytest.mark.parametrize("seed", range(120))
def test_a_sample_is_that_of_the_graph_without_the_label_edges(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    graph, fanout = Graph(rng, seed % 2, 60), rng.choice([-1, 1, 2, 4])
    kind, timed = rng.choice(graph.kinds), rng.random() < 0.5
    labels = graph.edges[kind][:4] + graph.random_edges(rng, 2)
    chosen = rng.sample(graph.kinds, 2) if graph.typed and rng.random() < 0.5 else True
    options = {
        "replace": rng.random() < 0.3,
        "temporal_strategy": rng.choice(["uniform", "last"]),
        "weight_attr": rng.choice([None, "edge_weight"]),
        "subgraph_type": rng.choice(["directional"] * 3 + ["induced"]),
        "strictly_before": timed and rng.random() < 0.5,
        "neg_sampling_ratio": rng.choice([None, 1]),
    }
    induced = options["subgraph_type"] == "induced"
    for batch in graph.loader(
        [fanout] * 2, kind, labels, timed, exclude_label_edges=chosen, **options
    ):
        own = [labels[i] for i in graph.at(batch, kind).input_id]
        joined = [{(kind[0], source), (kind[2], target)} for source, target, _ in own]
        for each, edges in graph.edges.items():
            sources, targets = (graph.positions(batch, name) for name in each[::2])
            origins = [
                graph.at(batch, name).batch.tolist() if timed else [0] * len(nodes)
                for name, nodes in zip(each[::2], (sources, targets), strict=True)
            ]
            sampled, taken = graph.at(batch, each), collections.defaultdict(list)
            for (row, column), edge in zip(
                sampled.edge_index.t().tolist(), sampled.e_id.tolist(), strict=True
            ):
                assert edges[edge][:2] == (sources[row], targets[column])
                taken[column].append(edge)
            expanded = (
                len(targets) if induced else sum(graph.at(batch, each[2]).num_sampled_nodes[:2])
            )
            for column, node in enumerate(targets[:expanded]):
                limit = own[origins[1][column]][2] - options["strictly_before"] if timed else 99
                allowed = sorted(
                    (time, edge)
                    for edge, (source, target, time) in enumerate(edges)
                    if target == node
                    and time <= limit
                    and not (
                        (chosen is True or each in chosen)
                        and {(each[0], source), (each[2], target)} in joined
                    )
                )
                if timed and options["temporal_strategy"] == "last" and fanout > 0 and not induced:
                    allowed = allowed[-fanout:]
                assert set(taken[column]) <= {edge for _, edge in allowed}
                if induced:
                    inside = {edge for _, edge in allowed if edges[edge][0] in sources}
                    assert timed or set(taken[column]) == inside
                elif options["replace"] and fanout > 0:
                    assert len(taken[column]) == fanout * bool(allowed)
                else:
                    assert (
                        len({*taken[column]})
                        == len(taken[column])
                        == min(len(allowed), fanout % 99)
                    )


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("weights", [[1] * 6, [1, 3, 2, 5, 3, 4], [1, 1e20, 2, 1e30, 3, 4]])
def test_the_edges_that_are_left_keep_their_odds(replace, weights):
    """Edges 1 and 3 are the label edge."""
    data = pyg.data.Data(edge_index=T([[2, 1, 3, 1, 4, 5], [0] * 6]), num_nodes=7)
    data.edge_weight, count = T(weights).double(), 20_000
    options = {"weight_attr": "edge_weight"} if max(weights) > 1 else {}
    options |= {"replace": replace, "disjoint": True, "batch_size": count, "seed": 0}
    (batch,) = Loader(
        data, [2], T([[1], [0]]).repeat(1, count), exclude_label_edges=True, **options
    )
    left, odds = {edge: weights[edge] for edge in (0, 2, 4, 5)}, collections.Counter()
    for a, b in itertools.product(left, left):
        if replace or a != b:
            total = sum(left.values())
            odds[frozenset([a, b])] += left[a] / total * left[b] / (total - left[a] * (not replace))
    assert_odds(list(map(frozenset, batch.e_id.view(count, 2).tolist())), odds)


@pytest.mark.parametrize("seed", range(80))
def test_negatives_are_exactly_the_allowed_pairs(seed):
    rng = random.Random(seed)
    graph = Graph(rng, seed % 2, rng.choice([10, 90]))
    kind, timed, mode = rng.choice(graph.kinds), seed % 3 > 0, rng.choice(["binary", "triplet"])
    labels, strict = graph.random_edges(rng, 5), timed and rng.random() < 0.5
    weights = [rng.choice([None, T([1.0, 0, 2, 1, 1, 2])]) for _ in range(2)]
    known = {edge[:2] for edge in graph.edges[kind] + labels}

    def drawable(end, time):
        seen = {
            edge[side]
            for each, edges in graph.edges.items()
            for edge in edges
            for side in (0, 1)
            if each[2 * side] == kind[2 * end] and edge[2] <= time - strict
        }
        return [
            i for i in (seen if timed else range(NODES)) if weights[end] is None or weights[end][i]
        ]

    allowed = {
        i: set(
            itertools.product(
                drawable(0, time) if mode == "binary" else [source], drawable(1, time)
            )
        )
        - known
        for i, (source, _, time) in enumerate(labels)
    }
    sampling = pyg.sampler.NegativeSampling(
        mode, 1500, src_weight=weights[0], dst_weight=weights[1]
    )
    options = {"neg_sampling": sampling, "strictly_before": strict, "filter_negatives": True}
    if not any(allowed.values()):
        with pytest.raises(ValueError, match="5 of the 5 label edges can have no negative"):
            graph.loader([0], kind, labels, timed, **options)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = graph.loader([0], kind, labels, timed, seed=seed, **options)
    assert any("leaves them out" in str(each.message) for each in caught) != all(allowed.values())

    drawn = collections.defaultdict(set)
    for batch in loader:
        ids = graph.at(batch, kind).input_id
        sources, targets = (T(graph.positions(batch, name)) for name in kind[::2])
        if mode == "binary":
            rows, columns = graph.at(batch, kind).edge_label_index[:, len(ids) :]
        else:
            rows = graph.at(batch, kind[0]).src_index.repeat(1500)
            columns = graph.at(batch, kind[2]).dst_neg_index.t().flatten()
        for i, *pair in torch.stack(
            [ids.repeat(1500), sources[rows], targets[columns]], 1
        ).tolist():
            drawn[i].add(tuple(pair))
    assert drawn == {i: pairs for i, pairs in allowed.items() if pairs}


@pytest.mark.parametrize("heavy", [2, 1e9])
@pytest.mark.parametrize("mode", ["binary", "triplet"])
def test_allowed_negatives_keep_their_odds(mode, heavy):
    weights, edges = [heavy, 1, 2, 3], [(0, 0), (1, 0), (2, 0), (3, 0), (0, 1), (2, 3)]
    data = pyg.data.Data(edge_index=T(edges).t(), num_nodes=4)
    shares = {"src_weight": T([1.0, 2, 3, 4]), "dst_weight": T(weights).double()}
    sampling = pyg.sampler.NegativeSampling(mode, 20_000, **shares)
    (batch,) = Loader(
        data, [0], T([[0], [0]]), neg_sampling=sampling, filter_negatives=True, seed=0
    )
    pairs = set(itertools.product(range(4 if mode == "binary" else 1), range(4))) - set(edges)
    odds = {(a, b): (a + 1) * weights[b] for a, b in pairs}
    if mode == "binary":
        drawn = list(map(tuple, batch.n_id[batch.edge_label_index[:, 1:]].t().tolist()))
    else:
        drawn = [(0, target) for target in batch.n_id[batch.dst_neg_index[0]].tolist()]
    assert_odds(drawn, {pair: odd / sum(odds.values()) for pair, odd in odds.items()})


def stream():
    return pyg.data.Data(edge_index=T([[0, 2, 1], [1, 3, 2]]), time=T([1, 2, 3]), num_nodes=4)


@pytest.mark.filterwarnings("ignore:filter_negatives")
def test_label_edges_that_are_left_out_change_no_other_label_or_id():
    options = {"time_attr": "time", "edge_label_time": [1, 2, 3], "strictly_before": True}
    options |= {"neg_sampling_ratio": 1, "filter_negatives": True, "batch_size": 9}
    (batch,) = Loader(stream(), [1], edge_label=T([0, 1, 2]), input_id=T([7, 8, 9]), **options)
    assert (batch.input_id.tolist(), batch.edge_label.tolist()) == ([8, 9], [2, 3, 0, 0])
    with pytest.raises(ValueError, match="Your sampler counts them"):
        Loader(stream(), [1], sampler=[0, 1, 2], **options)


def test_time_limits_apply_to_a_given_sampler_without_changing_it():
    sampler = pinion.pyg.NeighborSampler(stream(), [-1], time_attr="time")
    options = {
        "edge_label_index": T([[1], [2]]),
        "edge_label_time": [3],
        "neighbor_sampler": sampler,
    }
    for more, expected in [
        ({"strictly_before": True}, [0]),
        ({"time_window": 1}, [2]),
        ({}, [0, 2]),
    ]:
        (batch,) = Loader(stream(), [], **options, **more)
        assert batch.e_id.tolist() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filter_negatives": True}, "needs neg_sampling"),
        ({"exclude_label_edges": [BUYS]}, "must be a bool"),
        ({"strictly_before": True}, "need a graph with times"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Loader(stream(), [1], **options)


@pytest.mark.parametrize(
    ("of_edge", "of_label", "is_refused"),
    [
        (T([0.7]), [0.7], True),
        (T([2**24 + 1]).float(), [2**24 + 1], True),
        (T([2**24 + 3]), T([2**24 + 3]).float(), True),
        (T([2**60 - 1]), [float(2**60 - 1)], True),
        (np.array([1], "M8[s]"), np.array([1500], "M8[ms]"), True),
        (T([0.7]), T([0.7]).double(), False),
        (T([3]), T([3.0]), False),
        (np.array([1], "M8[s]"), np.array([1000], "M8[ms]"), False),
        (np.array([1500], "M8[ms]"), np.array([1], "M8[s]"), False),
    ],
)
def test_rounding_never_puts_a_label_edge_in_its_own_sample(of_edge, of_label, is_refused):
    data = pyg.data.Data(edge_index=T([[0], [1]]), edge_time=of_edge, num_nodes=2)
    options = {"time_attr": "edge_time", "edge_label_time": of_label, "strictly_before": True}
    if is_refused:
        with pytest.raises(ValueError, match="Give both the same type"):
            Loader(data, [-1], **options)
    else:
        assert [batch.num_edges for batch in Loader(data, [-1], **options)] == [0]


@pytest.mark.parametrize("limit", [{"strictly_before": True}, {"time_window": 1}])
def test_a_time_limit_on_times_that_could_be_nodes_or_edges_is_refused(limit):
    times = dict.fromkeys(("time", "node_time", "edge_time"), T([1, 9]))
    data = pyg.data.Data(edge_index=T([[1, 0], [0, 1]]), num_nodes=2, **times)
    options = {"edge_label_index": T([[0], [1]]), "edge_label_time": [2], **limit}
    sampler = pinion.pyg.NeighborSampler(data, [-1], time_attr="time")
    for given in ({"time_attr": "time"}, {"neighbor_sampler": sampler}):
        with pytest.raises(ValueError, match="'node_time' or 'edge_time'"):
            Loader(data, [-1], **options, **given)
    for name, expected in (("node_time", [1]), ("edge_time", [0])):
        (batch,) = Loader(data, [-1], time_attr=name, **options)
        assert batch.e_id.tolist() == expected


def test_an_unknown_type_to_exclude_is_refused():
    graph = Graph(random.Random(0), True, 9)
    with pytest.raises(ValueError, match="'sells', which is not one of"):
        graph.loader([1], BUYS, [(0, 0, 0)], False, exclude_label_edges=["rev_buys", "sells"])
