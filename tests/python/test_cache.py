"""`CachedHashTensor`. Its model is the plain table."""

import contextlib
import copy
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import sim_control as sim
import torch
import torch_pinion as pinion
from key_kinds import KINDS, make_keys
from support import assert_same
from torch_pinion import CachedHashTensor, HashTensor

pytestmark = pytest.mark.tables


def numbered(count, width=4):
    return HashTensor(torch.arange(count), torch.randn(count, width))


def hit_share(cache, keys):
    before = cache.stats()["hits"]
    cache[keys]
    return (cache.stats()["hits"] - before) / len(keys)


def random_step(rng, cache, table, kind):
    query = make_keys(kind, [int(rng.paretovariate(0.4)) % 70 for _ in range(rng.randrange(30))])
    action = rng.choice(["get"] * 4 + ["prefetch", "prefetch and get", "assign", "invalidate"])
    if "prefetch" in action:
        cache.prefetch(query)
    if "get" in action:
        default = rng.choice([None, 3])
        assert_same(cache.get(query, default), table.get(query, default))
    elif action == "assign" and not table._bits:
        keys = make_keys(kind, rng.sample(range(8), 3))
        rows = torch.randint(100, (3, *table.shape[1:])).to(table.dtype)
        cache[keys] = rows.to(cache.device)
        assert_same(table[keys], rows)
    elif action == "invalidate" and rng.random() < 0.3:
        table._stored.numpy()[:] = table._stored.numpy()[::-1].copy()  # unseen by PyTorch
        cache.invalidate()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", ["floats", "columns", "numbers", "quantised", "mapped"])
def test_answers_are_the_tables(device, kind, rows, tmp_path):
    rng = random.Random(kind + rows)
    values = {"columns": torch.randn(3, 60).T, "numbers": torch.randint(99, (60,)).short()}
    table = HashTensor(make_keys(kind, range(60)), values.get(rows, torch.randn(60, 2, 3)))
    if rows == "quantised":
        table = table.quantize(rng.choice([8, 4]))
    elif rows == "mapped":
        pinion.save_file(table, tmp_path / "table")
        table = pinion.load_file(tmp_path / "table")
    cache = CachedHashTensor(table, device, rng.choice([1, 7, 20]))
    for _ in range(40):
        random_step(rng, cache, table, kind)


@pytest.mark.setups("sim", "bare-sim")
@pytest.mark.parametrize("quantised", [False, True])
def test_answers_are_still_the_tables_after_any_driver_call_fails(quantised):
    table = numbered(40).quantize() if quantised else numbered(40)
    query = torch.tensor([30, 31, 0, 99, 30, 32])
    for call in itertools.count(1):
        cache = CachedHashTensor(table, "pinion", 3)
        cache[[0, 1, 2]], cache[[0, 30, 31]]  # so that the next lookup evicts
        injected = sim.counts().injected_failures
        with sim.failing(call), contextlib.suppress(RuntimeError):
            cache.prefetch(query[:1])
            cache[query]
        with contextlib.suppress(RuntimeError):  # a failure of clean-up comes out later
            torch.pinion.synchronize()
            pinion.trim_pinned()
        assert_same(cache[torch.arange(40)], table.as_tensor())
        if sim.counts().injected_failures == injected:
            break
    assert call > 5


def test_keys_may_be_on_the_device_in_any_shape_and_outnumber_the_cache(device):
    table = numbered(70_000)
    cache = CachedHashTensor(table, device, 300)
    for query in (torch.tensor(5), torch.randint(80_000, (3, 700)), torch.zeros(0, 2).long()):
        cache.prefetch(query.to(device))
        for _ in range(3):
            rows = cache[query.to(device)]
            assert rows.device == device
            assert_same(rows, table[query])


def test_one_pass_over_cold_keys_does_not_flush_it(device):
    cache, hot = CachedHashTensor(numbered(5000), device, 50), torch.arange(50)
    assert hit_share(cache, hot) == 0
    for cold in torch.arange(50, 5000).split(500):
        cache[cold.repeat(2)]
    assert hit_share(cache, hot) == 1


@pytest.mark.setups("unregistered")
def test_it_follows_a_new_hot_set():
    cache = CachedHashTensor(numbered(1000), "cpu", 100)
    for hot in torch.arange(300).split(100):
        assert [hit_share(cache, hot) for _ in range(30)][-1] == 1


@pytest.mark.setups("sim")
def test_a_missed_row_is_copied_once_and_a_prefetched_one_not_again():
    cache = CachedHashTensor(numbered(1000, 256), "pinion", 10)
    query, before = torch.arange(100).repeat(3), sim.counts().bytes_to_device
    cache[query]
    copied = sim.counts().bytes_to_device - before
    # Row numbers of 2 bytes: each query's slot, first positions, repeats, and the admitted rows.
    assert copied == 100 * 1024 + 2 * (300 + 100 + 2 * 200 + 2 * 10)
    assert cache.stats() == {"hits": 0, "misses": 300, "rows_copied": 100, "bytes_copied": copied}
    cache.prefetch(query + 100)
    cache.prefetch(query + 200)
    assert hit_share(cache, query + 100) == hit_share(cache, query + 200) == 1
    assert cache.stats()["bytes_copied"] == sim.counts().bytes_to_device - before <= 306 * 1024


@pytest.mark.setups("sim")
def test_lookups_do_not_wait_for_the_device():
    table, query = numbered(100), torch.arange(0, 120, 3)
    caches = [CachedHashTensor(each, "pinion", 10) for each in (table, table.quantize())]
    with sim.held(torch.pinion.current_stream()):
        results = [cache[query] for cache in caches]
    assert_same(results, [table[query], table.quantize()[query]])


@pytest.mark.setups("host", "sim", "opencl")
def test_the_race_checker_finds_nothing_on_any_stream():
    rng, table = random.Random(0), HashTensor(make_keys("int", range(60)), torch.randn(60, 4))
    streams = [torch.pinion.current_stream(), torch.Stream("pinion"), torch.Stream("pinion")]
    with pinion.check_races():
        for each in (table, table.quantize()):
            cache = CachedHashTensor(each, "pinion", 9)
            for _ in range(60):
                with rng.choice(streams):
                    keys = make_keys("int", rng.choices(range(70), k=9))
                    cache.prefetch(keys[: rng.randrange(10)])
                    cache[keys].sum()
                    random_step(rng, cache, each, "int")


def test_threads_share_it(device):
    table = numbered(300)
    cache = CachedHashTensor(table, device, 20)

    def work(own):
        for turn in range(30):
            cache[own] = float(turn)
            query = torch.randint(4, 300, (40,))
            cache.prefetch(query)
            assert_same(cache[query], table[query])
            assert cache[own].tolist() == [turn] * 4

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_it_notices_writes_through_pytorch_and_can_be_copied_and_compiled(device):
    table = numbered(5)
    cache = CachedHashTensor(table, device, 5)
    with torch.inference_mode():
        cache[[1]]
    table[1] = 7.0
    assert cache[1].tolist() == copy.deepcopy(cache)[1].tolist() == [7] * 4
    assert (len(cache), 4 in cache, 5 in cache) == (5, True, False)
    double = torch.compile(lambda keys: cache[keys] * 2, backend="eager")
    assert double(torch.tensor([1])).tolist() == [[14] * 4]


def test_wrong_uses_are_refused_and_change_nothing(device):
    table = HashTensor([1, 2], torch.ones(2, 3, dtype=torch.uint8))
    cache, trained = CachedHashTensor(table, device, 1), numbered(2).requires_grad_()
    for error, message, action in [
        (ValueError, "max_rows", lambda: CachedHashTensor(table, device, 0)),
        (ValueError, "on the CPU", lambda: CachedHashTensor(table.to("meta"), device, 1)),
        (ValueError, "meta", lambda: CachedHashTensor(table, "meta", 1)),
        (TypeError, "with values", lambda: CachedHashTensor(HashTensor([1]), device, 1)),
        (RuntimeError, "no gradients", lambda: CachedHashTensor(trained, device, 1)[0]),
        (KeyError, "give a default", lambda: cache[[1, 3]]),
        (KeyError, "assigned", lambda: cache.__setitem__([1, 3], 0)),
        (TypeError, "only keys", lambda: cache[:, 0]),
        (TypeError, "string", lambda: cache[["a"]]),
    ]:
        with pytest.raises(error, match=message):
            action()
    assert_same(cache[[1, 2]], table.as_tensor())


@pytest.mark.parametrize("made_in_inference", [False, True])
@pytest.mark.parametrize("used_in_inference", [False, True])
def test_it_notices_a_write_through_any_alias_of_the_table(
    device, made_in_inference, used_in_inference
):
    with torch.inference_mode(made_in_inference):
        table = numbered(3)
        earlier, cache = table.detach(), CachedHashTensor(table, device, 3)
    writes = [
        lambda: table.__setitem__([1], 5.0),
        lambda: table.add_(1),
        lambda: table.as_tensor()[1].mul_(2),
        lambda: table.data.add_(1),
        lambda: table[1:].__setitem__(1, 3.0),
        lambda: earlier.sub_(1),
        lambda: cache.__setitem__([1], 9.0),
    ]
    if not made_in_inference:  # or these are inference tensors, whose writes leave no record
        writes += [lambda: table.view(-1).add_(1), lambda: table.t().mul_(2)]
    with torch.inference_mode(made_in_inference or used_in_inference):
        for write in writes:
            shares = [hit_share(cache, [1]) for _ in range(4)]
            assert shares[-1] == 1
            write()
            assert_same(cache[[1]], table[[1]])
