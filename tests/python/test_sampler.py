import collections
import concurrent.futures
import itertools
import os
import random
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pandas as pd
import pytest
import torch
from support import ROOT, assert_same, run_python
from torch_pinion import HashTensor
from torch_pinion.data import NeighborSampler

pytestmark = pytest.mark.setups("unregistered")

KINDS = [("user", "buys", "item"), ("item", "sold to", "user"), ("user", "knows", "user")]


@pytest.mark.parametrize("seed", range(30))
def test_a_sample_is_a_breadth_first_search_with_limits(seed):
    rng = random.Random(seed)
    ids = [rng.randrange(-(2**63), 2**63) for _ in range(12)]
    graph = {
        kind: [(rng.choice(ids), rng.choice(ids)) for _ in range(rng.randrange(40))]
        for kind in KINDS
    }
    fanouts = {kind: [rng.randrange(-1, 4) for _ in range(seed % 4)] for kind in KINDS}
    seeds = rng.choices([*ids, 0], k=rng.randrange(6))
    tensors = {k: torch.tensor(e, dtype=torch.int64).view(-1, 2).t() for k, e in graph.items()}
    found = NeighborSampler(tensors, fanouts).sample(seeds, "user")

    nodes, done = {"user": list(seeds), "item": []}, dict.fromkeys(["user", "item"], 0)
    edges = {
        kind: zip(*found.edge_index[kind].tolist(), found.edge_ids[kind].tolist(), strict=True)
        for kind in KINDS
    }
    for hop in range(seed % 4):
        ends = {name: len(reached) for name, reached in nodes.items()}
        for kind in KINDS:
            sources, _, targets = (nodes.get(name) for name in kind)
            taken = list(itertools.islice(edges[kind], found.edge_counts[kind][hop]))
            expected = collections.Counter()
            for position in range(done[kind[2]], ends[kind[2]]):
                degree = sum(target == targets[position] for _, target in graph[kind])
                expected[position] = min(degree, fanouts[kind][hop] % 1000)
            assert collections.Counter(col for _, col, _ in taken) == expected
            assert len(set(taken)) == len(taken)
            for row, col, edge in taken:
                source, target = graph[kind][edge]
                if source not in sources:
                    sources.append(source)
                assert (row, targets[col]) == (sources.index(source), target)
        for name in nodes:
            assert found.node_counts[name][hop + 1] == len(nodes[name]) - ends[name]
        done = ends
    assert {name: reached.tolist() for name, reached in found.nodes.items()} == nodes
    assert all(next(rest, None) is None for rest in edges.values())


def star(degree):
    return torch.stack([torch.arange(1, degree + 1), torch.zeros(degree, dtype=torch.int64)])


def test_every_subset_is_as_likely():
    picks = NeighborSampler(star(6), [3], seed=0).sample([0] * 40_000).edge_ids.view(-1, 3)
    counts = collections.Counter(map(frozenset, picks.tolist()))
    assert len(counts) == 20
    assert sum((count - 2000) ** 2 / 2000 for count in counts.values()) < 50  # p is about 1e-4


def test_a_large_fanout_is_uniform_too():
    picks = NeighborSampler(star(400), [200], seed=0).sample([0] * 1000).edge_ids.view(-1, 200)
    assert all(len(set(row)) == 200 for row in picks.tolist())
    assert (picks.view(-1).bincount() - 500).abs().max() < 80  # five standard deviations


def test_samples_repeat_by_seed_and_epoch_on_any_number_of_threads(threads):
    def sample(sampler):
        return sampler.sample([0] * 10_000).edge_ids.tolist()

    seeded, free = NeighborSampler(star(9), [2], seed=1), NeighborSampler(star(9), [2])
    first = sample(seeded)
    torch.set_num_threads(2)
    assert sample(seeded) == first != sample(NeighborSampler(star(9), [2], seed=2))
    seeded.set_epoch(1)
    assert sample(seeded) != first
    torch.manual_seed(5)
    first = sample(free)
    assert sample(free) != first
    torch.manual_seed(5)
    assert sample(free) == first


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: NeighborSampler(star(3).t(), [1]), ValueError, "2 rows"),
        (lambda: NeighborSampler(star(3).bool(), [1]), TypeError, "not a mask"),
        (lambda: NeighborSampler(star(3), [1]).sample([0], time=[1]), ValueError, "no edge_time"),
        (lambda: timed([1]).sample([0]), ValueError, "needs a time"),
        (lambda: timed([1]).sample([0], time=[1, 2]), ValueError, "length of the seeds"),
        (lambda: timed([1]).sample([0], time=STAMPS[:1]), TypeError, "must hold numbers"),
        (lambda: timed([1], temporal_strategy="first"), ValueError, "'uniform' or 'last'"),
        (lambda: timed([1], node_time=HashTensor([1])), ValueError, "not both"),
        (lambda: NeighborSampler(star(3), [1], node_time=HashTensor([1])), ValueError, "2 has no"),
        (
            lambda: NeighborSampler(star(3), [2**40], replace=True).sample([0]),
            ValueError,
            "at most",
        ),
        (lambda: NeighborSampler(star(3), [-2]), ValueError, "-1 for all"),
        (lambda: NeighborSampler({"a": star(3)}, [1]), ValueError, "edge types"),
        (lambda: NeighborSampler({KINDS[0]: star(3)}, {KINDS[1]: [1]}), ValueError, "must name"),
        (lambda: NeighborSampler({KINDS[0]: star(3)}, [1]).sample([0]), ValueError, "node_type"),
        (lambda: NeighborSampler(star(3), [1]).sample([[0]]), ValueError, "1 dimension"),
        (lambda: NeighborSampler(star(3), [1]).sample([0.5]), TypeError, "integer ids"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def timed(times, **options):
    return NeighborSampler(star(len(times)), [-1], edge_time=times, **options)


STAMPS = np.array(["1969-12-31T23:59:58", "1969-12-31T23:59:59", "2020-01-01"], "M8[s]")


@pytest.mark.parametrize(
    ("times", "limit", "count"),
    [
        ([2**60, 2**60 + 1], [2**60], 1),
        ([2**60, 2**60 + 1], [float(2**60)], 1),
        ([-2, -1, 0], [-1.5], 1),
        ([1, 2], [float("inf")], 2),
        ([1 - 2**63], [-1e30], 0),
        ([float(2**60), float(2**60 + 256)], [2**60 + 255], 1),
        ([-0.5, 0.0, 0.5], [-0.0], 2),
        (torch.tensor([0.1]), [0.1], 0),  # float32's 0.1 is the larger
        (STAMPS, np.array([-1500], "M8[ms]"), 1),
        (STAMPS.astype("M8[ns]"), np.array(["9999-01-01"], "M8[D]"), 3),
        (pd.Series(STAMPS).dt.tz_localize("UTC"), [pd.Timestamp("2020-01-01 00:30+01:00")], 2),
    ],
)
def test_times_compare_exactly_in_any_type(times, limit, count):
    assert timed(times).sample([0], time=limit).edge_ids.tolist() == list(range(count))


def test_later_edges_may_have_finer_times():
    numbers, stamps = timed([-1, 3]), timed(STAMPS)
    numbers.add_edges([[7], [0]], edge_time=[2.5])
    stamps.add_edges([[7], [0]], edge_time=np.array([-1500], "M8[ms]"))
    assert numbers.sample([0, 0], time=[2, 3]).edge_ids.tolist() == [0, 0, 2, 1]
    assert stamps.sample([0], time=STAMPS[1:2]).edge_ids.tolist() == [0, 3, 1]
    with pytest.raises(ValueError, match="neither holds them all"):
        timed([2**60 + 1]).add_edges([[7], [0]], edge_time=[0.5])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"edge_weight": [1, -1]}, ValueError, "non-negative.*position 1"),
        ({"edge_weight": [1, float("inf")]}, ValueError, "at most"),
        ({"edge_weight": [float("nan"), 1]}, ValueError, "NaN at position 0"),
        ({"edge_weight": ["a", "b"]}, TypeError, "must hold numbers"),
        ({"edge_weight": [1]}, ValueError, "length of the edges"),
        ({"edge_weight": None}, ValueError, "edge_weight is needed"),
        ({"edge_time": [1, None]}, ValueError, "null at position 1"),
        ({"edge_time": STAMPS[:2]}, TypeError, "must hold numbers, as the graph's"),
        ({"edge_index": [[0.5, 9], [0]]}, ValueError, "2 sources and 1 targets"),
        ({"edge_index": [[0.5, 9], pd.Series([0, None])]}, ValueError, "targets must not be null"),
        ({"edge_index": [[0.5, 9], ["a", "b"]]}, TypeError, "strings"),
        ({"edge_index": [[2**63, 9], [-1, 0]]}, ValueError, "fit"),
        ({"edge_index": pd.DataFrame(np.zeros((3, 3)))}, ValueError, "pair of columns"),
    ],
)
def test_edges_that_are_refused_change_nothing(change, error, message):
    sampler = timed([1, 2], edge_weight=[1, 1])
    good = {"edge_index": [[8, 9], [0, 0]], "edge_weight": [1, 1], "edge_time": [1, 1]}
    with pytest.raises(error, match=message):
        sampler.add_edges(**good | change)
    sampler.add_edges(**good)
    found = sampler.sample([0], time=[5])
    assert_same(found.nodes, torch.tensor([0, 1, 8, 9, 2]))
    assert found.edge_ids.tolist() == [0, 2, 3, 1]


def test_seeded_samples_are_those_of_the_first_release():
    assert NeighborSampler(star(9), [3], seed=7).sample([0, 0]).edge_ids.tolist() == [
        4,
        3,
        1,
        3,
        4,
        6,
    ]


def test_a_saved_sampler_of_format_2_opens():
    sampler = torch.load(ROOT / "tests/fixtures/sampler_2.pt", weights_only=False)
    found = sampler.sample(["cy"], "user", time=STAMPS[1:2])
    assert (list(found.nodes["user"]), found.edge_ids[KINDS[2]].tolist()) == (["cy", "bo"], [1])
    state = sampler.__getstate__()
    state["_core"]["version"] = 3
    with pytest.raises(ValueError, match="upgrade"):
        sampler.__setstate__(state)


def test_samplers_hold_no_file_open():
    before = len(os.listdir("/proc/self/fd"))
    samplers = [NeighborSampler(star(2), [1], seed=seed) for seed in range(50)]
    assert len(os.listdir("/proc/self/fd")) - before < len(samplers) / 10


def test_a_sample_sees_all_of_an_addition_or_none():
    sampler = NeighborSampler(star(100), [-1])
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        samples = [pool.submit(lambda: [sampler.sample([0]) for _ in range(200)]) for _ in range(2)]
        for first in range(100, 10_000, 100):
            sampler.add_edges(star(100) + torch.tensor([[first], [0]]))
    for found in itertools.chain(*(each.result() for each in samples)):
        assert len(found.nodes) % 100 == 1
        assert found.nodes.equal(torch.arange(len(found.nodes)))


def test_a_sampler_that_is_sent_shares_its_graph_until_either_changes():
    ours = timed([1, 2], edge_weight=[1, 2], seed=0)
    theirs = ForkingPickler.loads(ForkingPickler.dumps(ours))
    ours.add_edges([[8], [0]], [1], [0.5])
    theirs.add_edges([[9], [0]], [1], [3])
    assert ours.sample([0], time=[9]).nodes.tolist() == [0, 8, 1, 2]
    assert theirs.sample([0], time=[9]).nodes.tolist() == [0, 1, 2, 9]


def test_a_sampler_works_under_a_default_device_and_with_tensors_on_it():
    run_python(
        """
        pinion.register("sim")
        torch.set_default_device("pinion")
        times = pinion.HashTensor(torch.tensor([0, 1, 2]), torch.tensor([5, 6, 5]))
        edges = torch.tensor([[1, 2], [0, 0]])
        sampler = pinion.data.NeighborSampler(edges, [2], seed=0, node_time=times)
        (found,) = pinion.data.Prefetcher([sampler.sample(torch.tensor([0]))], "pinion")
        assert (found.nodes.tolist(), found.batch.tolist()) == ([0, 2], [0, 0])
        """
    )
