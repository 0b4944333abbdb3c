"""The sampler against brute force on small graphs, and its odds against arithmetic."""

import collections
import datetime
import fractions
import itertools
import math
import pickle
import random

import numpy as np
import pytest
import torch
from key_kinds import KINDS, as_python, containers, make_keys
from torch_pinion import HashTensor
from torch_pinion.data import NeighborSampler

pytestmark = pytest.mark.setups("unregistered")

TYPES = [("user", "buys", "item"), ("item", "sold to", "user"), ("user", "knows", "user")]
CLOCKS = [
    lambda n: n - 5,
    lambda n: (n - 5) / 4,
    lambda n: datetime.datetime(1969, 12, 31, 23, 59, 55) + datetime.timedelta(seconds=n),
]


def is_in_time(time, limit, options):
    window = options["time_window"]
    is_late = time > limit or (time == limit and options["strictly_before"])
    return not is_late and (window is None or limit - time <= window)


def check_against_brute_force(found, graph, fanouts, seeds, limits, options):
    """An edge of `graph` is (source, target, weight, time). A node is (origin, key)."""
    disjoint = options["disjoint"] or limits is not None
    nodes = {"user": [(i * disjoint, key) for i, key in enumerate(seeds)], "item": []}
    edges = {
        kind: zip(*found.edge_index[kind].tolist(), found.edge_ids[kind].tolist(), strict=True)
        for kind in TYPES
    }
    done = dict.fromkeys(nodes, 0)
    for hop in range(len(fanouts[TYPES[0]])):
        ends = {name: len(reached) for name, reached in nodes.items()}
        for kind in TYPES:
            sources, targets, fanout = nodes[kind[0]], nodes[kind[2]], fanouts[kind][hop]
            taken = list(itertools.islice(edges[kind], found.edge_counts[kind][hop]))
            assert all(done[kind[2]] <= column < ends[kind[2]] for _, column, _ in taken)
            for position in range(done[kind[2]], ends[kind[2]]):
                origin, key = targets[position]
                own = [edge for _, column, edge in taken if column == position]
                allowed = [
                    (time, edge)
                    for edge, (_, target, weight, time) in enumerate(graph[kind])
                    if target == key
                    and weight != 0
                    and (time is None or is_in_time(time, limits[origin], options))
                ]
                if options["temporal_strategy"] == "last" and 0 <= fanout < len(allowed):
                    allowed = (
                        sorted(allowed)[len(allowed) - fanout :]
                        if allowed[0][0] is not None
                        else allowed
                    )
                assert set(own) <= {edge for _, edge in allowed}
                if options["replace"] and fanout >= 0:
                    assert len(own) == fanout * bool(allowed)
                else:
                    assert len(set(own)) == len(own) == min(len(allowed), fanout % 1000)
            for row, column, edge in taken:
                source = targets[column][0], graph[kind][edge][0]
                if source not in sources:
                    sources.append(source)
                assert row == sources.index(source)
        for name in nodes:
            assert found.node_counts[name][hop + 1] == len(nodes[name]) - ends[name]
        done = ends
    assert all(next(rest, None) is None for rest in edges.values())
    for name, reached in nodes.items():
        assert as_python(found.nodes[name]) == [key for _, key in reached]
        if disjoint:
            for each in (found, type(found)(*found)):  # as a loader rebuilds it
                assert each.batch[name].tolist() == [origin for origin, _ in reached]
    assert disjoint or found.batch is None


@pytest.mark.parametrize("seed", range(160))
def test_a_growing_graph_samples_as_brute_force_does(seed):
    rng = random.Random(seed)
    key_kind, clock = list(KINDS)[seed % len(KINDS)], rng.choice(CLOCKS)
    keys = make_keys(key_kind, range(1, 11))
    weighted = rng.sample(TYPES, rng.choice([0, 2]))
    timed = rng.sample(TYPES, rng.choice([0, 0, 2, 3]))
    node_times = {key: rng.randrange(10) for key in keys} if not timed and seed % 3 == 0 else None
    options = {"replace": rng.random() < 0.3, "disjoint": rng.random() < 0.3, "seed": seed}
    options["temporal_strategy"] = rng.choice(["uniform", "last"])
    has_times, width = bool(timed or node_times), rng.choice([None, 0, 2, 5])
    options["strictly_before"] = has_times and rng.random() < 0.5
    options["time_window"] = None
    if has_times and width is not None:
        options["time_window"] = width if node_times else clock(width) - clock(0)
    fanouts = {kind: [rng.randrange(-1, 4) for _ in range(seed % 4)] for kind in TYPES}

    def new_edges(kind):
        edges = []
        for _ in range(rng.choice([0, 3, 25])):
            source, target = rng.choices(keys, k=2)
            time = clock(rng.randrange(10)) if kind in timed else None
            if node_times and kind[0] == "user":
                time = node_times[source]
            edges.append(
                (source, target, rng.choice([0, 0.5, 3]) if kind in weighted else None, time)
            )
        return edges

    def column(values):
        return rng.choice(containers(key_kind))(values)

    def arguments(graph):
        def field(index, kinds):
            return {k: [edge[index] for edge in graph[k]] for k in graph if k in kinds} or None

        ends = {
            kind: (column(field(0, TYPES)[kind]), column(field(1, TYPES)[kind])) for kind in graph
        }
        return {"edge_index": ends, "edge_weight": field(2, weighted), "edge_time": field(3, timed)}

    if node_times:
        options["node_time"] = {"user": HashTensor(keys, list(node_times.values()))}
    graph = {kind: new_edges(kind) for kind in TYPES}
    sampler = NeighborSampler(num_neighbors=fanouts, **arguments(graph), **options)
    for _ in range(4):
        seeds = rng.choices(keys, k=rng.randrange(5))
        time = [clock(rng.randrange(10)) for _ in seeds] if timed else None
        limits = [node_times[key] for key in seeds] if node_times else time
        given = column(seeds)
        found = sampler.sample(given, "user", time=time)
        check_against_brute_force(found, graph, fanouts, seeds, limits, options)

        whole = NeighborSampler(num_neighbors=fanouts, **arguments(graph), **options)
        for other in (whole, pickle.loads(pickle.dumps(sampler))):
            again = other.sample(given, "user", time=time)
            assert all(again.edge_ids[kind].equal(found.edge_ids[kind]) for kind in TYPES)
        more = {kind: new_edges(kind) for kind in rng.sample(TYPES, rng.randrange(1, 4))}
        sampler.add_edges(**arguments(more))
        graph = {kind: graph[kind] + more.get(kind, []) for kind in TYPES}


@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("text", [False, True])
def test_a_large_graph_is_the_same_on_any_threads_and_in_any_batches(threads, disjoint, text):
    ends, times = torch.randint(40_000, (2, 300_000)), torch.randint(1000, (300_000,))
    names = np.array([f"n{n}" for n in range(40_000)], object) if text else np.arange(40_000) * 77
    values = {"edge_time": times} if disjoint else {}
    values |= {"edge_weight": torch.rand(300_000)} if text else {}
    seeds, limits = names[:3000], torch.randint(1000, (3000,)) if disjoint else None
    whole = NeighborSampler(names[ends], [3, 3], seed=0, **values).sample(seeds, time=limits)
    assert (whole.nodes[whole.edge_index] == names[ends[:, whole.edge_ids]]).all()
    if disjoint:
        assert whole.batch[whole.edge_index[0]].equal(whole.batch[whole.edge_index[1]])
        assert (times[whole.edge_ids] <= limits[whole.batch[whole.edge_index[1]]]).all()
    origins = whole.batch.tolist() if disjoint else itertools.repeat(0)
    assert len(set(zip(origins, whole.nodes.tolist(), strict=False))) == len(whole.nodes)

    torch.set_num_threads(2)
    grown = NeighborSampler([[], []], [3, 3], seed=0, **dict.fromkeys(values, ()))
    for part in torch.arange(300_000).tensor_split([10, 1000, 20_000, 100_000]):
        grown.add_edges(names[ends[:, part]], **{name: each[part] for name, each in values.items()})
    assert grown.sample(seeds, time=limits).edge_ids.equal(whole.edge_ids)


def star(degree):
    return torch.stack([torch.arange(1, degree + 1), torch.zeros(degree, dtype=torch.int64)])


def assert_odds(outcomes, odds):
    counts = collections.Counter(outcomes)
    assert set(counts) <= set(odds)
    for outcome, odd in odds.items():
        expected = odd * len(outcomes)
        assert abs(counts[outcome] - expected) <= 5 * math.sqrt(expected) + 1, outcome


def picks(degree, fanout, time=None, count=30_000, **options):
    sampler = NeighborSampler(star(degree), [fanout], seed=0, **options)
    times = None if time is None else [time] * count
    return sampler.sample([0] * count, time=times).edge_ids.view(count, fanout).tolist()


@pytest.mark.parametrize(
    "weights",
    [[1, 2, 3], [1, 2, 0, 3, 4, 5], [1e30, 1e-30, 2e-30, 3e-30, 4e-30], [50, 1, 2, 3, 1, 1]],
)
def test_weighted_edges_are_drawn_one_after_another(weights):
    odds = collections.Counter()
    for first, second in itertools.permutations(range(len(weights)), 2):
        rest = math.fsum(weight for i, weight in enumerate(weights) if i != first)
        odds[frozenset([first, second])] += weights[first] / sum(weights) * weights[second] / rest
    assert_odds(list(map(frozenset, picks(len(weights), 2, edge_weight=weights))), +odds)


@pytest.mark.parametrize("weights", [None, [1, 0, 3, 4]])
def test_draws_with_replacement_are_independent(weights):
    shares = [weight / sum(weights or [1] * 4) for weight in weights or [1] * 4]
    odds = {
        (a, b): shares[a] * shares[b] for a in range(4) for b in range(4) if shares[a] * shares[b]
    }
    assert_odds(list(map(tuple, picks(4, 2, replace=True, edge_weight=weights))), odds)


def test_times_limit_the_draws_and_leave_their_odds():
    times, weights = [4, 9, 1, 5, 3], [1, 50, 2, 3, 4]
    assert_odds([e for (e,) in picks(5, 1, 5, edge_time=times)], dict.fromkeys([0, 2, 3, 4], 0.25))
    options = {"edge_time": times, "edge_weight": weights}
    assert_odds([e for (e,) in picks(5, 1, 5, **options)], {0: 0.1, 2: 0.2, 3: 0.3, 4: 0.4})
    last = picks(5, 2, 5, replace=True, temporal_strategy="last", **options)
    assert_odds([edge for pair in last for edge in pair], {0: 0.25, 3: 0.75})


def test_many_edges_of_a_hub_are_distinct_and_uniform():
    rows = picks(40_000, 200, count=500)
    assert all(len(set(row)) == 200 for row in rows)
    assert_odds([edge // 1000 for row in rows for edge in row], dict.fromkeys(range(40), 1 / 40))


@pytest.mark.parametrize("heavy", [1e18, 1e290])
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("earlier", [1, 5, 64])
def test_weights_outside_the_window_do_not_change_the_odds(heavy, replace, earlier):
    weights = (
        [heavy] * earlier + [1e-320, 3e-320, 2e-320, 4e-320][:: 1 if replace else -1] + [heavy]
    )
    weights = weights if heavy > 1e18 else [heavy] * earlier + [1, 3, 2, 4, heavy]
    own = dict(enumerate(weights[earlier:-1], earlier))
    options = {"edge_weight": weights, "edge_time": range(len(weights)), "time_window": 3}
    drawn = picks(len(weights), 1, earlier + 3, replace=replace, **options)
    assert_odds([e for (e,) in drawn], {e: w / sum(own.values()) for e, w in own.items()})


def test_the_draws_after_a_dominant_edge_follow_the_other_weights():
    weights = [1 + n % 3 for n in range(300)]
    weights[77] = 1e30
    rows = picks(300, 3, edge_weight=weights, count=10_000)
    assert all(row[0] == 77 and len(set(row)) == 3 for row in rows)
    total = sum(weights[:77] + weights[78:])
    assert_odds([row[1] for row in rows], {e: w / total for e, w in enumerate(weights) if e != 77})
    many = picks(300, 200, edge_weight=weights, count=50)
    assert all(row[0] == 77 and len(set(row)) == 200 for row in many)


NUMBERS = {
    torch.int64: [-(2**63) + 1, -3, 0, 1, 2, 2**53, 2**53 + 1, 2**62 + 1, 2**63 - 1],
    torch.float32: [-2.5, -0.0, 0.1, 1.0, 1.7e9, 1.7e9 + 128, 2.0**53],
    torch.float64: [-1e300, -5e-324, 0.0, 0.1, 0.3, 1.0, 2.0**53 + 2, 2.0**63, 1e300],
}


@pytest.mark.parametrize(("own", "given"), list(itertools.product(NUMBERS, NUMBERS)), ids=str)
def test_time_limits_are_exact_across_dtypes(own, given):
    times, limits = (torch.tensor(NUMBERS[dtype], dtype=dtype) for dtype in (own, given))
    windows = [None, 0, 1, 0.2, 128, 1e-300, 2**53 + 1, 1e300, math.inf]
    for strict, window in itertools.product((False, True), windows):
        options = {"strictly_before": strict, "time_window": window}
        sampler = NeighborSampler(star(len(times)), [-1], edge_time=times, **options)
        found = sampler.sample([0] * len(limits), time=limits)
        exact = [list(map(fractions.Fraction, each.tolist())) for each in (times, limits)]
        assert list(zip(found.edge_index[1].tolist(), found.edge_ids.tolist(), strict=True)) == [
            (seed, edge)
            for seed, limit in enumerate(exact[1])
            for edge, time in enumerate(exact[0])
            if is_in_time(time, limit, options)
        ], options


@pytest.mark.parametrize("units", list(itertools.product(["D", "s", "ns"], repeat=3)), ids=str)
def test_time_limits_are_exact_across_units(units):
    nanoseconds = np.array([-86_400 * 10**9, -1, 0, 1, 10**9, 86_400 * 10**9, 86_401 * 10**9])
    times, limits = (nanoseconds.view("M8[ns]").astype(f"M8[{unit}]") for unit in units[:2])
    for strict in (False, True):
        options = {"strictly_before": strict, "time_window": np.timedelta64(1, units[2])}
        sampler = NeighborSampler(star(len(times)), [-1], edge_time=times, **options)
        assert sampler.sample([0] * len(limits), time=limits).edge_ids.tolist() == [
            edge
            for limit in limits
            for edge, time in enumerate(times)
            if is_in_time(time, limit, options)
        ]


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        (None, {"strictly_before": True}, "need a graph with times"),
        (None, {"time_window": 1}, "need a graph with times"),
        ([1], {"time_window": -1}, "negative"),
        ([1], {"time_window": math.nan}, "NaN"),
        ([1], {"time_window": [1, 2]}, "one number"),
        ([1], {"time_window": "1D"}, "not strings"),
        ([1], {"time_window": datetime.timedelta(1)}, "must be a number"),
        ([CLOCKS[2](0)], {"time_window": 5}, "must be a duration"),
        ([CLOCKS[2](0)], {"time_window": CLOCKS[2](9)}, "not a timestamp"),
    ],
)
def test_a_time_limit_that_cannot_apply_is_refused(times, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        NeighborSampler(star(1), [1], edge_time=times, **options).sample([0], time=times)
