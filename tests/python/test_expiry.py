"""`expire` and the choice of whom to evict, against a model made of dicts."""

import copy
import random
from collections import Counter

import pytest
import torch
from key_kinds import KINDS, as_python, make_keys
from support import ROOT, assert_same
from test_saving import saved_and_loaded
from torch.optim.swa_utils import AveragedModel
from torch_pinion.nn import HashEmbedding, HashEmbeddingBag

pytestmark = pytest.mark.tables


class Model:
    def __init__(self, max_rows, eviction):
        self.max_rows, self.counts_uses = max_rows, eviction == "lfu"
        self.uses, self.last, self.now, self.seen = {}, {}, (0, 0), 0

    def call(self, ids, rows, is_training=True):
        """`rows` has the ids in the order of their rows, which decides between equals."""
        self.now = (self.now[0] + 1, 0) if is_training else (self.now[0], self.now[1] + 1)
        victims = sorted(
            (key for key in rows if key not in ids),
            key=lambda key: (self.uses[key] * self.counts_uses, self.last[key]),
        )
        excess = len({*rows, *ids}) - (self.max_rows or 10**9)
        self.erase(victims[: max(excess, 0)])
        for key, count in Counter(ids).items():
            self.uses[key], self.last[key] = self.uses.get(key, 0) + count, self.now
        self.seen += len(ids)
        if self.max_rows and self.seen >= 10 * self.max_rows:
            self.seen, self.uses = 0, {key: count // 2 for key, count in self.uses.items()}

    def erase(self, ids):
        for key in ids:
            self.uses.pop(key, None), self.last.pop(key, None)

    def expire(self, calls):
        self.erase(idle := [k for k, last in self.last.items() if last[0] <= self.now[0] - calls])
        return len(idle)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("max_rows", "eviction"), [(None, "lru"), (12, "lru"), (12, "lfu")])
def test_a_run_keeps_the_ids_that_the_model_keeps(device, max_rows, eviction, seed):
    rng = random.Random(f"{max_rows}{eviction}{seed}")
    kind, model = rng.choice(list(KINDS)), Model(max_rows, eviction)
    options = {"max_rows": max_rows, "eviction": eviction, "device": device}
    module = HashEmbedding(2, **options)
    for _ in range(200):
        ids = make_keys(kind, [int(50 * rng.random() ** 3) for _ in range(rng.randrange(9))])
        action, rows = rng.random(), as_python(module.keys())
        if action < 0.05:
            assert module.expire(calls := rng.randrange(12)) == model.expire(calls)
        elif action < 0.1:
            module.erase(ids[:2]), model.erase(ids[:2])
        elif action < 0.2:
            module.update(ids, torch.ones(len(ids), 2)), model.call(ids, rows, False)
        elif action < 0.25:
            state, module = saved_and_loaded(module.state_dict()), HashEmbedding(2, **options)
            module.load_state_dict(state)
        elif action < 0.3:
            module = copy.deepcopy(module)
            module.eval()(ids), module.train().find(ids)
        else:
            module(ids), model.call(ids, rows)
        assert set(as_python(module.keys())) == set(model.last)


@pytest.mark.parametrize(("eviction", "stays"), [("lru", False), ("lfu", True)])
def test_one_off_ids_evict_a_popular_one_only_by_recency(eviction, stays):
    bag = HashEmbeddingBag(2, max_rows=100, eviction=eviction)
    for _ in range(100):
        bag([["popular"] * 10])
    for batch in range(2):
        bag([[f"{batch}-{n}" for n in range(60)]])
    assert bool(bag.find("popular") >= 0) == stays


def test_counts_fade_so_that_new_favourites_get_the_rows():
    module = HashEmbedding(1, max_rows=20, eviction="lfu")
    for first in (0, 100):
        for step in range(300):
            module(torch.arange(4) + first + step % 4 * 4)
    assert module.find(torch.arange(100, 116)).ge(0).all()


def test_expired_ids_take_their_state_with_them_and_leave_the_averages_too():
    module = HashEmbedding(2, seed=0)
    optimizer, average = torch.optim.Adam(module.parameters()), AveragedModel(module)
    for ids in (["a", "b"], ["c"], ["a"]):
        module(ids).sum().backward()
        optimizer.step()
        average.update_parameters(module)
    kept = module.eval()(["a", "c"]), optimizer.state[module.weight]["exp_avg"][[0, 2]]
    assert [module.expire(calls) for calls in (3, 2**62, 2, 2)] == [0, 0, 1, 0]
    assert sorted(average.module.keys()) == sorted(module.keys()) == ["a", "c"]
    assert_same((module(["a", "c"]), optimizer.state[module.weight]["exp_avg"]), kept)
    assert module.expire(0) == 2


@pytest.mark.parametrize("max_rows", [None, 10_000])
@pytest.mark.parametrize("updates", [499, 1023, 1024, 2100])
def test_updates_are_no_training_calls(updates, max_rows):
    module = HashEmbedding(1, max_rows=max_rows)
    module([-1]), module([0])
    for key in range(1, updates + 1):
        module.update([key], [[1.0]])
    assert [module.expire(2), module.expire(1)] == [0, 1]
    module([-2])
    resumed = HashEmbedding(1, max_rows=max_rows)
    resumed.load_state_dict(saved_and_loaded(module.state_dict()))
    for each in (module, resumed):
        assert [each.expire(calls) for calls in (2, 1, 0)] == [0, updates + 1, 1]


def test_a_released_checkpoints_ages_are_in_calls():
    state = torch.load(ROOT / "tests/fixtures/embedding_options_1.pt", weights_only=False)
    state = state["state_dict"]
    ages = state["ages"]
    module = HashEmbedding(state["weight"].size(1))
    module.load_state_dict(state)
    assert 0 < module.expire(1) == ages.lt(ages.max()).sum()


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="'lru' or 'lfu', not 'LFU'"):
        HashEmbedding(1, eviction="LFU")
    with pytest.raises(TypeError, match="'lru' or 'lfu', not None"):
        HashEmbedding(1, eviction=None)
    module = HashEmbedding(1, eviction="lfu")
    module([1])
    with pytest.raises(ValueError, match="at least 0"):
        module.expire(-1)
    with pytest.raises(TypeError, match="integer"):
        module.expire(0.5)
    assert (module.num_embeddings, repr(module)) == (1, "HashEmbedding(1, eviction='lfu')")
